"""`Run`: what a contender's function is given, in the process made for it."""

import contextlib
import gc
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.harness import memory
from benchmarks.server.catalog import BUCKET, Entry


@dataclass
class Timing:
    """One rank's timed part. A contender may set `nbytes` late, if only then it knows."""

    nbytes: int
    output_bytes: int
    start: float = 0.0
    stop: float = 0.0
    cpu_seconds: float = 0.0
    peak_bytes: int = 0


@dataclass
class Run:
    contender: str
    endpoint: str
    data: Any
    """What the workload's `prepare` returned."""
    entries: dict[str, Entry]
    scratch: Path
    """A folder on disk that all ranks share, empty unless the contender has a `setup`."""
    rank: int
    world_size: int
    shrink: int
    harness: Connection = field(init=False, repr=False)

    def url(self, name: str) -> str:
        return f"gs://{BUCKET}/{name}"

    def key(self, name: str) -> str:
        """The object's path with its bucket and no scheme."""
        return f"{BUCKET}/{name}"

    def path(self, name: str) -> Path:
        """The local file that the server reads the object from."""
        return Path(str(self.entries[name].path))

    def size(self, name: str) -> int:
        return self.entries[name].size

    def scaled(self, amount: int) -> int:
        """Return a size or count, shrunk as the data was."""
        return max(amount // self.shrink, 1)

    def storage_options(self, **settings: Any) -> dict[str, Any]:
        """Anonymous access to the server, for cisternfs or gcsfs."""
        return {"token": "anon", "endpoint_url": self.endpoint, **settings}

    @contextlib.contextmanager
    def timed(self, nbytes: int = 0, *, output_bytes: int = 0, phase: str = "") -> Iterator[Timing]:
        """Time the block, which delivers `nbytes` and allocates `output_bytes` for its result.

        All ranks enter together and leave together. The measures are:

            seconds         from the first rank's start to the last one's end
            MB/s            `nbytes`, summed over the ranks
            CPU s/GiB       of the ranks and of their children that have ended
            peak MiB        growth of the resident size, on the rank where it is largest
            extra MiB       the same, less `output_bytes`
            requests, stalled, MB pulled, MB pushed, server CPU s
                            as the server counted them; none over TLS
            pulled/size     bytes pulled for each byte of the workload's data

        To time several blocks, give each a `phase`: it goes before its measures' names.
        """
        timing = Timing(nbytes, output_bytes)
        gc.collect()  # Or the full collection that importing torch has made due lands on someone.
        self._meet("start", phase)
        resident, cpu_seconds = memory.reset_peak_bytes(), _cpu_seconds()
        timing.start = time.monotonic()
        yield timing
        timing.stop = time.monotonic()
        timing.cpu_seconds = _cpu_seconds() - cpu_seconds
        timing.peak_bytes = memory.peak_bytes() - resident
        self._meet("stop", timing)

    def record(self, measure: str, value: float) -> None:
        """Add a measure of the contender's own. Of several ranks' values, the largest counts."""
        self.harness.send(("record", (measure, float(value))))

    def _meet(self, event: str, value: object) -> None:
        self.harness.send((event, value))
        self.harness.recv()


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
