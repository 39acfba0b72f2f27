"""Exclusive claims on byte ranges of one empty lock file.

POSIX record locks vanish with their process, are not inherited by a fork, and need just one
descriptor. They do not keep threads apart, so a table does that, which `LOCK` guards and keeps in
step with the kernel. They are polled, because a blocked `fcntl` cannot be cancelled and sees
deadlocks among threads where there are none.
"""

import ctypes
import errno
import fcntl
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence

from cistern_cache._store import Span
from cistern_cache._sync import LOCK

SLOT_BYTES = 1 << 23
"""No span crosses a multiple of this."""

_KIND = [("kind", ctypes.c_short), ("whence", ctypes.c_short)]
_RANGE = [("start", ctypes.c_int64), ("length", ctypes.c_int64), ("pid", ctypes.c_int)]


class _Flock(ctypes.Structure):
    _fields_ = [*_KIND, *_RANGE] if sys.platform == "linux" else [*_RANGE, *_KIND]


# Called with the GIL held: getting it back from a busy thread takes 5 ms, and these are made in
# long series, under locks that others wait for.
libc = ctypes.PyDLL(None, use_errno=True)
libc.fcntl.argtypes = (ctypes.c_int, ctypes.c_int)


class Claims:
    """One for each lock file and process: closing any descriptor of it drops all its locks."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = self._open()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.after_fork()

    def after_fork(self) -> None:
        self._held: dict[int, list[Span]] = {}

    def is_current(self) -> bool:
        """Whether the lock file is still the one that other processes would open."""
        return os.fstat(self._descriptor).st_nlink > 0

    def reopen(self) -> None:
        descriptor = self._open()
        os.dup2(descriptor, self._descriptor, inheritable=False)
        os.close(descriptor)

    def take(self, spans: Sequence[Span]) -> bool:
        """Claim all of the spans or none, without waiting."""
        with LOCK:
            for start, end in spans:
                for low, high in self._held.get(start // SLOT_BYTES, ()):
                    if low < end and start < high:
                        return False
            try:
                for span in spans:
                    self._held.setdefault(span[0] // SLOT_BYTES, []).append(span)
                    self._set(fcntl.F_WRLCK, span)
            except BaseException as error:
                self._release(spans)
                if isinstance(error, OSError) and error.errno in (errno.EAGAIN, errno.EACCES):
                    return False
                raise
            return True

    def wait_for(
        self,
        spans: Sequence[Span],
        seconds: float,
        cancelled: Callable[[], bool] = bool,
        least_pause: float = 0.001,
    ) -> bool:
        """`take` the spans, unless the time runs out or the wait is cancelled first."""
        began = time.monotonic()
        while not self.take(spans):
            waited = time.monotonic() - began
            if waited >= seconds or cancelled():
                return False
            time.sleep(min(max(waited / 4, least_pause), 50 * least_pause, 0.1))
        return True

    def release(self, spans: Sequence[Span]) -> None:
        with LOCK:
            self._release(spans)

    def _release(self, spans: Sequence[Span]) -> None:
        for span in spans:
            held = self._held.get(span[0] // SLOT_BYTES, [])
            if span in held:
                held.remove(span)
                if not held:
                    del self._held[span[0] // SLOT_BYTES]
                self._set(fcntl.F_UNLCK, span)

    def _set(self, kind: int, span: Span) -> None:
        request = _Flock(kind=kind, start=span[0], length=span[1] - span[0])
        if libc.fcntl(self._descriptor, fcntl.F_SETLK, ctypes.byref(request)):
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number), self._path)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
