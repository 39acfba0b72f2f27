"""Reporting a parallel job's progress to an fsspec callback."""

import threading
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK


class Progress:
    """An fsspec callback that many threads may report to. The lock is held during its calls."""

    def __init__(self, callback: Any, lock: Any = None) -> None:
        self._callback = callback or DEFAULT_CALLBACK
        self._lock = lock or threading.Lock()

    def set_size(self, size: int) -> None:
        with self._lock:
            self._callback.set_size(size)

    def relative_update(self, count: int) -> None:
        with self._lock:
            self._callback.relative_update(count)

    def branched(self, source: str, target: str) -> "Progress":
        with self._lock:
            return Progress(self._callback.branched(source, target).__enter__(), self._lock)

    def close(self) -> None:
        with self._lock:
            self._callback.__exit__(None, None, None)
