"""Keeping first-touch page faults out of the timings, and reading peak memory. Linux only."""

import mmap
import re
from pathlib import Path


class Ballast:
    """Memory that is touched early, and freed just before a timed part.

    A virtual machine hands idle free memory back to its host within seconds, and the next touch
    then costs 3 s/GiB. Holding it until the last moment leaves the contender memory that the host
    still backs.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._memory: mmap.mmap | None = None

    def hold(self) -> None:
        if self._memory is None and self._size:
            import numpy as np

            self._memory = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
            self._memory.madvise(mmap.MADV_HUGEPAGE)
            np.frombuffer(self._memory, np.uint8)[:: mmap.PAGESIZE] = 1

    def release(self) -> None:
        if self._memory is not None:
            self._memory.close()
            self._memory = None


def reset_peak_bytes() -> int:
    """Lower this process's peak resident size to its present one, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
