"""A job's trace files, summed up in one pass whose memory does not grow with their length."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cistern_cache._policy import POLICIES
from cistern_cache._settings import CacheSettings
from cistern_cache.simulator._frames import Frame, Integers, frames_of
from cistern_cache.trace import TraceError

Progress = Callable[[float], object]
"""Told what share of a step is done."""

_BUCKETS = 1 << 22
_MOST_OBJECTS = 1 << 19
_MOST_REQUESTS = 20_000


@dataclass
class Process:
    path: Path
    host: str
    memory_bytes: int
    epoch_ns: int
    """What to add to its clock for the time of day."""
    began_ns: int
    ended_ns: int
    frames: int = 1
    """How many are sound. A job that is still running may have added more."""
    cut_short: bool = False
    full: bool = False
    loader: tuple[float, ...] = (0, 0, 0)
    """Batches, and the seconds that their consumer waited and was busy."""


@dataclass(eq=False)
class Stream:
    """The reads of one cache in one process."""

    process: Process
    first_ns: int
    last_ns: int = 0
    settings: CacheSettings = field(default_factory=CacheSettings)
    disk_bytes: int = 0
    disk_folder: str | None = None
    counters: dict[str, float] = field(default_factory=dict)
    read_bytes: int = 0


class Trace:
    """Raises `TraceError` unless the files are traces with a read among them."""

    def __init__(self, paths: Sequence[Path], progress: Progress = lambda done: None) -> None:
        self.processes: list[Process] = []
        self.streams: dict[tuple[Path, int], Stream] = {}
        self.reads = self.read_bytes = self.largest_call_bytes = 0
        """A read is one span of one call."""
        self.streamed_reads = 0
        """Those that began where the one before them ended."""
        self.requests = self.fetched_bytes = 0
        self.timings: dict[str, list[Integers]] = {}
        """By host, the first requests of each process: time of day, duration and length."""
        self.popularity = np.zeros(_BUCKETS, np.int32)
        """How many reads began at each place, by `places`."""
        self.objects = np.zeros((0, 3), np.int64)
        """Id, size and bytes read, most read first. Of very many, only the first are here."""
        self.touched_bytes = 0
        """About how much of the objects was read at least once."""
        self._unmerged: list[Integers] = []
        self._unmerged_count = 0
        for index, path in enumerate(paths):
            try:
                self._scan(path)
            except TraceError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                raise TraceError(f"{path} is a damaged trace ({error!r})") from None
            progress((index + 1) / len(paths))
        self._merge_objects()
        self.touched_bytes += int(self.objects[:, 1:].min(axis=1).sum())
        if not self.reads:
            where = paths[0] if len(paths) == 1 else f"each of the {len(paths)} files"
            raise TraceError(f"{where} is empty: it has no reads from remote storage")

    def frames(self, progress: Progress = lambda done: None) -> Iterator[tuple[Stream, Frame]]:
        """Read the files again, one process after another."""
        total, done = sum(process.frames for process in self.processes), 0
        for process in self.processes:
            for frame in frames_of(process.path, process.frames):
                progress((done := done + 1) / total)
                if isinstance(frame, Frame) and len(frame.kind):
                    yield self.streams[process.path, frame.about["cache"]], frame

    def most_streams_at_once(self) -> int:
        """How many caches shared one machine's memory."""
        changes = sorted(
            (process.host, process.epoch_ns + at, change)
            for process in (stream.process for stream in self.streams.values())
            for at, change in ((process.began_ns, 1), (process.ended_ns + 1, -1))
        )
        return int(np.cumsum([change for *_, change in changes]).max())

    def _scan(self, path: Path) -> None:
        frames = frames_of(path)
        if not isinstance(head := next(frames, None), dict):
            return  # Killed before its first frame was whole.
        about = head["process"]
        memory, epoch, began = (int(about[key]) for key in ("memory_bytes", "epoch_ns", "began_ns"))
        process = Process(path, str(about["host"]), memory, epoch, began, ended_ns=began)
        self.processes.append(process)
        timed = 0
        for frame in frames:
            if frame is None:
                process.cut_short = True
                break
            process.frames += 1
            if isinstance(frame, dict):
                process.full |= "full" in frame
                process.ended_ns = max(process.ended_ns, int(frame.get("ended_ns", 0)))
                batches, waited, busy = map(float, frame.get("loader", process.loader))
                process.loader = (batches, waited, busy)
                continue
            self.requests += len(frame.requests)
            self.fetched_bytes += int(frame.requests[:, 2].sum())
            if len(wanted := frame.requests[: _MOST_REQUESTS - timed]):
                timed += len(wanted)
                shifted = wanted + np.array([process.epoch_ns, 0, 0])
                self.timings.setdefault(process.host, []).append(shifted)
            if len(frame.kind):
                self._count(process, frame)

    def _count(self, process: Process, frame: Frame) -> None:
        about = frame.about
        new = Stream(process, int(frame.time_ns[0]))
        stream = self.streams.setdefault((process.path, about["cache"]), new)
        stream.last_ns = int(frame.time_ns[-1])
        process.ended_ns = max(process.ended_ns, stream.last_ns)
        stream.settings = _settings(about["settings"])
        stream.counters = {name: float(value) for name, value in about["counters"].items()}
        stream.disk_bytes = int(about["context"].get("disk_bytes", 0))
        stream.disk_folder = str(about["context"]["disk_folder"]) if stream.disk_bytes else None
        lengths = np.where(frame.is_hint(), 0, frame.lengths)
        stream.read_bytes += (length := int(lengths.sum()))
        self.read_bytes += length
        self.reads += int(frame.is_span.sum())
        self.streamed_reads += frame.streamed_reads()
        largest = int(np.bincount(frame.owners(), lengths).max())
        self.largest_call_bytes = max(self.largest_call_bytes, largest)
        np.add.at(self.popularity, places(frame)[frame.is_span], np.int32(1))
        read = np.bincount(frame.object, lengths, len(frame.ids)).astype(np.int64)
        self._unmerged.append(np.stack([frame.ids, frame.sizes, read], axis=1))
        self._unmerged_count += len(read)
        if self._unmerged_count > _MOST_OBJECTS:
            self._merge_objects()

    def _merge_objects(self) -> None:
        table = np.concatenate([self.objects, *self._unmerged])
        self._unmerged, self._unmerged_count = [], 0
        _, first, inverse = np.unique(table[:, 0], return_index=True, return_inverse=True)
        merged = table[first]
        merged[:, 2] = np.bincount(inverse, table[:, 2])
        merged = merged[np.argsort(-merged[:, 2], kind="stable")]
        self.objects = merged[:_MOST_OBJECTS]
        self.touched_bytes += int(merged[_MOST_OBJECTS:, 1:].min(axis=1).sum())


def places(frame: Frame) -> Integers:
    """For each row, a hash of its object and of the 4 KiB in which it starts."""
    return (frame.ids[frame.object] + (frame.first >> 12) * 0x9E3779B1) % _BUCKETS


def _settings(recorded: dict[str, Any]) -> CacheSettings:
    names = ("block_bytes", "max_bytes", "read_ahead_bytes", "max_connections")
    sizes: dict[str, Any] = {name: int(recorded[name]) for name in names}
    settings = dataclasses.replace(CacheSettings(**sizes), policy=recorded["policy"])
    if min(sizes.values()) < 0 or not settings.max_connections or settings.policy not in POLICIES:
        raise ValueError("impossible settings")
    return settings
