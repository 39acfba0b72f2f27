"""The threads that make requests, and the order in which they take them.

Threads start when needed and end when idle. They are bare `_thread` threads: starting a
`threading.Thread` waits for it to run, which takes 5 ms each while another thread is busy in
Python, and bare ones never delay exit. `LOCK` guards everything here.
"""

import _thread
import logging
from collections import deque
from collections.abc import Callable

from cistern_cache._sync import LOCK

_IDLE_SECONDS = 30
_log = logging.getLogger("cisternfs.cache")


class Job:
    __slots__ = ("buffer_bytes", "taken")

    def __init__(self, buffer_bytes: int) -> None:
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
        """Jobs that someone waits for. A job may be in both queues; it runs once."""
        self.speculative: deque[Job] = deque()
        self._limit = limit
        self._buffer_room = buffer_room
        self._buffer_bytes = 0
        self._busy: dict[_Worker, int] = {}  # With the buffer bytes of its job.
        self._idle: list[_Worker] = []  # The last has the warmest connection.

    def dispatch(self) -> None:
        """Start as many queued jobs as the limits allow. Requires the lock."""
        # Guesses never take every connection, so that a real read need not wait behind them.
        if self._drain(self.demanded, self._limit):
            self._drain(self.speculative, self._limit - self._limit // 4)

    def _drain(self, queue: deque[Job], limit: int) -> bool:
        while queue:
            job = queue[0]
            if not job.taken:
                needed = self._buffer_bytes + job.buffer_bytes
                crowded = job.buffer_bytes < needed > self._buffer_room() and job.buffer_bytes
                if crowded or len(self._busy) >= limit or not (self._idle or self._hire()):
                    return False
                worker = self._idle.pop()
                self._busy[worker] = job.buffer_bytes
                self._buffer_bytes = needed
                worker.job = job
                job.taken = True
                worker.wake.release()
            queue.popleft()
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
                worker.job.run()
            except Exception:
                _log.exception("A cache worker failed")
            worker.job = None
            with LOCK:
                self._buffer_bytes -= self._busy.pop(worker)
                self._idle.append(worker)
                self.dispatch()
