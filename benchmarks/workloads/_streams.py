"""Reading a file from start to end, keeping enough to check afterwards."""

from typing import IO

from benchmarks import Run, checks

_EDGE_BYTES = 16


class Stream:
    """Reads `file` to its end, keeping both ends of every chunk and some chunks whole.

    Keeping or hashing everything would cost a fast reader a large part of its time.
    """

    def __init__(self, file: IO[bytes], chunk_bytes: int, whole_every: int = 67) -> None:
        self._kept: list[tuple[int, bytes]] = []
        self._size = index = 0
        while chunk := file.read(chunk_bytes):
            head = chunk if index % whole_every == 0 else chunk[:_EDGE_BYTES]
            tail = chunk[-_EDGE_BYTES:]
            self._kept += [(self._size, head), (self._size + len(chunk) - len(tail), tail)]
            self._size += len(chunk)
            index += 1

    def check(self, run: Run, name: str) -> None:
        checks.require(self._size == run.size(name), f"{name}: ended after {self._size} bytes")
        for start, data in self._kept:
            checks.same_bytes(run, name, data, start, start + len(data))
