"""Running many blocking calls at once, and stopping them all when one fails."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cistern_cache import Transfer
from filesystem_api import Code, exception_for

Item = TypeVar("Item")
Result = TypeVar("Result")

# After a Ctrl-C, calls get this long to clean up. One stuck in a request finishes on its own.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.25


class Crew:
    """The threads of one job. Long calls use `check` and `waiting_for` so that they can stop."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._failures: list[BaseException] = []
        self._transfers: set[Transfer[Any]] = set()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return the results in order, or raise the first failure once the rest have stopped."""
        if len(items) < 2 or self._width < 2:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        indexes = iter(range(len(items)))

        def work() -> None:
            try:
                for index in indexes:
                    if self._failures:
                        return
                    results[index] = function(items[index])
            except BaseException as error:
                self._fail(error)

        threads = []
        try:
            for _ in range(min(self._width, len(items))):
                run = contextvars.copy_context().run  # It holds the caller's transaction.
                thread = threading.Thread(None, run, "cisternfs-job", (work,), daemon=True)
                thread.start()
                threads.append(thread)
            for thread in threads:
                while thread.is_alive():
                    thread.join(_POLL_SECONDS)
        except BaseException as error:
            self._fail(error)
            deadline = time.monotonic() + _GRACE_SECONDS
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
            raise
        if self._failures:
            raise self._failures[0]
        return results

    def check(self, url: str) -> None:
        if self._failures:
            raise exception_for(Code.CANCELLED, "another part of the job failed", url)

    @contextlib.contextmanager
    def waiting_for(self, transfer: Transfer[Any]) -> Iterator[None]:
        self._transfers.add(transfer)
        try:
            if self._failures:
                transfer.stop()
            yield
        finally:
            self._transfers.discard(transfer)

    def _fail(self, error: BaseException) -> None:
        self._failures.append(error)
        for transfer in self._transfers.copy():
            transfer.stop()
