"""Decoding a trace file's frames into arrays."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cistern_cache.trace import _format as fmt

Integers = NDArray[np.int64]

_LARGEST_OBJECT_BYTES = 1 << 50


class Frame:
    """One cache's events over a moment. `trace._format` says what the columns hold."""

    def __init__(self, about: dict[str, Any], body: bytes) -> None:
        self.about = about
        columns: dict[str, Integers] = {}
        offset = 0
        for key, names in fmt.COLUMNS.items():
            count = about[key]
            if not 0 <= count <= fmt.MOST_ROWS:
                raise ValueError(f"{count} {key} in a frame")
            for name in names:
                planes = np.frombuffer(body, np.uint8, 8 * count, offset).reshape(8, count)
                columns[name] = np.ascontiguousarray(planes.T).view("<i8").reshape(count)
                offset += 8 * count
        self._names = body[offset:]
        self.flags = columns["kind"]
        self.kind = self.flags & fmt.KIND_MASK
        self.time_ns, self.first, self.second = (columns[n] for n in ("time_ns", "first", "second"))
        self.object, self.ids, self.sizes = columns["object"], columns["id"], columns["size"]
        self.requests = np.stack([columns[name] for name in fmt.COLUMNS["requests"]], axis=1)
        self.is_span = (self.kind == fmt.READ) | (self.kind == fmt.SPAN)
        self.lengths = np.where(self.is_span, self.second - self.first, 0)
        within = (self.first >= 0) & (self.lengths > 0) & (self.second <= self.sizes[self.object])
        if not (
            within[self.is_span].all()
            and ((self.sizes >= 0) & (self.sizes <= _LARGEST_OBJECT_BYTES)).all()
            and (self.object >= 0).all()
            and (self.requests[:, 1:] >= 0).all()
        ):
            raise ValueError("a read lies outside its object")

    def owners(self) -> Integers:
        """For each row, the READ or BEGIN row that it belongs to, if it is a span."""
        rows = np.arange(len(self.kind))
        return np.maximum.accumulate(np.where(self.kind == fmt.SPAN, 0, rows))

    def is_hint(self) -> NDArray[np.bool_]:
        """For each row, whether it belongs to a call that only prefetched."""
        return (self.flags[self.owners()] & fmt.HINT).astype(bool)

    def streamed_reads(self) -> int:
        """How many reads began where the one before in their object ended."""
        spans = np.flatnonzero(self.is_span)
        spans = spans[np.argsort(self.object[spans], kind="stable")]
        return int((self.first[spans[1:]] == self.second[spans[:-1]]).sum())

    def names(self) -> list[str]:
        return [str(name) for name in json.loads(self._names)]


def frames_of(path: Path, limit: int | None = None) -> Iterator[Frame | dict[str, Any] | None]:
    """Yield up to `limit` frames, plain ones as their JSON, and `None` at a damaged one."""
    with path.open("rb") as file:
        for number, found in enumerate(fmt.read_frames(file, str(path))):
            if number == limit:
                return
            try:
                frame = found and (Frame(*found) if "cache" in found[0] else dict(found[0]))
            except (ValueError, TypeError, LookupError):
                frame = None
            yield frame
            if frame is None:
                return
