"""What the two ways of uploading a large object share."""

import abc
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gcsfs_plugin._chunks import Chunk
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import Target
from gcsfs_plugin._tasks import Scope, Task

_T = TypeVar("_T")
# A request that is cut off may still be carried out, after we have deleted what it makes.
_SETTLE_SECONDS = 1.0


class Upload(abc.ABC):
    """Takes chunks from one thread, sends them in the background, and releases them."""

    def __init__(self, store: Store, target: Target) -> None:
        self._store = store
        self._target = target
        self._scope = Scope()
        self._running: list[Task[Any]] = []
        self._failures: list[BaseException] = []

    @abc.abstractmethod
    def add(self, chunk: Chunk) -> None:
        """Start sending a full chunk that is not the last."""

    @abc.abstractmethod
    def finish(self, chunk: Chunk) -> None:
        """Send the last chunk and publish the object. If this fails, `abort` follows."""

    @abc.abstractmethod
    def _clean_up(self) -> None: ...

    def check(self) -> None:
        """Raise the first failure in the background, if there has been one."""
        if self._failures:
            raise self._failures[0]

    def abort(self) -> None:
        self._scope.wind_down()
        end = time.monotonic() + _SETTLE_SECONDS
        try:
            for task in self._running:
                task.wait(end - time.monotonic())
        finally:
            self._scope.cancel()
        for task in self._running:
            task.wait()
        self._clean_up()

    def _start(self, work: Callable[[], _T], chunk: Chunk | None = None) -> Task[_T]:
        def run() -> _T:
            try:
                return work()
            except BaseException as error:
                self._failures.append(error)
                self._scope.wind_down()
                raise
            finally:
                if chunk is not None:
                    chunk.release()

        self._running = [task for task in self._running if not task.done]
        self._running.append(task := Task(run))
        return task

    def _result(self, task: Task[_T]) -> _T:
        task.wait()
        self.check()
        return task.result()
