"""Host memory for results: backed by huge pages, yet given back tensor by tensor.

Touching fresh memory costs ten times as much with small pages as with huge ones, which is more
than receiving the bytes, and most tensors are too small to have huge pages of their own. So
tensors are packed into shared regions, each on whole small pages, which it returns to the system
when it dies. A region is unmapped with its last tensor.
"""

import mmap
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

from filesystem_api.buffers import address_of, allocate

Bytes = npt.NDArray[np.uint8]

_ALIGNMENT = 64
_SMALL_BYTES = 64 << 10
_REGION_BYTES = 32 << 20


class Arena:
    """Hands out about `expected_bytes` in all, untouched and aligned."""

    def __init__(self, expected_bytes: int) -> None:
        self._expected_bytes = expected_bytes
        self._free = memoryview(b"")

    def take(self, size: int) -> Bytes:
        expected, self._expected_bytes = self._expected_bytes, self._expected_bytes - size
        pages = size + -size % mmap.PAGESIZE
        if size < _SMALL_BYTES or (expected < 2 << 20 and pages > len(self._free)):
            padded = np.empty(size + _ALIGNMENT, np.uint8)
            start = -padded.ctypes.data % _ALIGNMENT
            return padded[start : start + size]
        if pages > _REGION_BYTES // 2:
            return np.frombuffer(allocate(size), np.uint8)
        if pages > len(self._free):
            self._free = allocate(_REGION_BYTES)
        block, self._free = self._free[:pages], self._free[pages:]
        # Views of this array, and tensors made from it, all keep it alive.
        array = np.frombuffer(block, np.uint8, size)
        region: Any = block.obj
        start = address_of(block) - address_of(memoryview(region))
        finalizer = weakref.finalize(array, region.madvise, mmap.MADV_DONTNEED, start, pages)
        finalizer.atexit = False
        return array
