"""The threads that make requests, and the order in which they take them.

Threads start when needed and end when idle. They are bare `_thread` threads: starting a
`threading.Thread` waits for it to run, which takes 5 ms each while another thread is busy in
Python, and bare ones never delay exit. `LOCK` guards everything here.
"""

import _thread
import logging
import os
import threading
from collections import deque
from collections.abc import Callable

from cistern_cache._settings import MIB
from cistern_cache._sync import LOCK

CORES = os.cpu_count() or 1
# More large requests than the cores can take in only get in each other's way: on two cores, 1 GiB
# took a quarter longer with all of it in flight.
LARGE_BYTES_IN_FLIGHT = max(CORES, 2) * 160 * MIB
_IDLE_SECONDS = 30
_log = logging.getLogger("cisternfs.cache")


class _Served(threading.local):
    by = "network"
    """What this thread's job waited for: network, disk, shared (another reader) or memory."""
    may_put_off = False
    """The read that this thread is making may raise `Occupied`."""


class Occupied(Exception):
    """Another process is fetching these bytes, so the worker had better take its next job."""


served = _Served()


class Job:
    __slots__ = ("buffer_bytes", "large_bytes", "taken")

    def __init__(self, buffer_bytes: int, length: int = 0) -> None:
        self.large_bytes = min(length, 8 * MIB) if length > MIB else 0
        """What it moves, if that is enough to keep a core busy. A longer one is no busier."""
        self.buffer_bytes = buffer_bytes
        """Memory that it needs while it runs, and that no other budget covers."""
        self.taken = False

    def run(self) -> None:
        """Called without the lock. Reports failures to whoever waits, rather than raising."""
        raise NotImplementedError


class _Worker:
    __slots__ = ("job", "wake")

    def __init__(self) -> None:
        self.job: Job | None = None
        self.wake = _thread.allocate_lock()
        self.wake.acquire()


class Workers:
    def __init__(self, limit: int, buffer_room: Callable[[], int]) -> None:
        self.demanded: deque[Job] = deque()
        """Jobs that someone waits for. A job may be in two queues; it runs once."""
        self.large: deque[Job] = deque()
        """The same, but long: they take their turn after short ones."""
        self.speculative: deque[Job] = deque()
        self._limit = limit
        self._buffer_room = buffer_room
        self._buffer_bytes = self._large_bytes = 0
        self._busy: dict[_Worker, tuple[int, int]] = {}  # With what its job adds to those two.
        self._idle: list[_Worker] = []  # The last has the warmest connection.

    def demand(self, job: Job) -> None:
        (self.large if job.large_bytes else self.demanded).append(job)

    def dispatch(self) -> None:
        """Start as many queued jobs as the limits allow. Requires the lock."""
        if self.demanded:
            self._drain(self.demanded, self._limit)
        if self.large:
            self._drain(self.large, self._limit)
        # Guesses never take every connection, so that a real read need not wait behind them.
        if self.speculative and not (self.demanded or self.large):
            self._drain(self.speculative, self._limit - self._limit // 4)

    def _drain(self, queue: deque[Job], limit: int) -> None:
        while queue:
            job = queue[0]
            if not job.taken:
                if len(self._busy) >= limit or not self._fits(job):
                    return
                if not (self._idle or self._hire()):
                    return
                worker = self._idle.pop()
                self._busy[worker] = (job.buffer_bytes, job.large_bytes)
                self._buffer_bytes += job.buffer_bytes
                self._large_bytes += job.large_bytes
                worker.job = job
                job.taken = True
                worker.wake.release()
            queue.popleft()

    def _fits(self, job: Job) -> bool:
        if job.large_bytes and self._large_bytes >= LARGE_BYTES_IN_FLIGHT:
            return False
        if job.buffer_bytes and self._buffer_bytes:
            return self._buffer_bytes + job.buffer_bytes <= self._buffer_room()
        return True

    def _hire(self) -> bool:
        worker = _Worker()
        try:
            _thread.start_new_thread(self._work, (worker,))
        except RuntimeError:  # The process may have no more threads: make do, if there are any.
            if self._busy:
                return False
            raise
        self._idle.append(worker)
        return True

    def _work(self, worker: _Worker) -> None:
        while True:
            if not worker.wake.acquire(timeout=_IDLE_SECONDS):
                with LOCK:
                    if worker.job is None:
                        self._busy.pop(worker, None)
                        self._idle = [other for other in self._idle if other is not worker]
                        return
                    worker.wake.acquire(blocking=False)
            try:
                assert worker.job is not None
                served.by = "network"
                worker.job.run()
            except Exception:
                _log.exception("A cache worker failed")
            worker.job = None
            with LOCK:
                self._rest(worker)

    def _rest(self, worker: _Worker) -> None:
        buffer_bytes, large_bytes = self._busy.pop(worker)
        self._buffer_bytes -= buffer_bytes
        self._large_bytes -= large_bytes
        self._idle.append(worker)
        self.dispatch()
