"""Uploading in parallel parts, which the server then joins.

A compose takes 32 sources, so each run of 32 parts is joined into a larger part while the upload
goes on, each run of 32 of those likewise, and so on. Only the last compose touches the object.
"""

from collections.abc import Sequence

from gcsfs_plugin._appends import append
from gcsfs_plugin._chunks import Chunk
from gcsfs_plugin._client import Resource
from gcsfs_plugin._parts import Parts
from gcsfs_plugin._publish import MOST_SOURCES, compose, upload
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import Target
from gcsfs_plugin._tasks import Task
from gcsfs_plugin._upload import Upload


class ComposedUpload(Upload):
    def __init__(self, store: Store, target: Target, *, appending: bool = False) -> None:
        super().__init__(store, target)
        self._appending = appending
        self._parts = Parts(store, target)
        # The unjoined parts, smallest kind first. In the object, a larger kind comes earlier.
        self._levels: list[list[Task[Resource]]] = [[]]

    def add(self, chunk: Chunk) -> None:
        data, part = chunk.seal(), self._parts.new()

        def send() -> Resource:
            return self._parts.stored(upload(self._store, part, data, self._scope))

        self._place(self._start(send, chunk), 0)

    def finish(self, chunk: Chunk) -> None:
        self.add(chunk)
        tasks = [task for level in reversed(self._levels) for task in level]
        while len(tasks) > MOST_SOURCES - self._appending:
            tasks[-MOST_SOURCES:] = [self._join(tasks[-MOST_SOURCES:])]
        sources = [self._result(task) for task in tasks]
        if self._appending:
            append(self._store, self._target, sources)
        else:
            compose(self._store, self._target, sources, consume=True)
        self._clean_up()  # Not every server deletes the sources when asked to.

    def _clean_up(self) -> None:
        self._parts.remove()

    def _place(self, task: Task[Resource], level: int) -> None:
        if level == len(self._levels):
            self._levels.append([])
        if len(self._levels[level]) == MOST_SOURCES:
            self._place(self._join(self._levels[level]), level + 1)
            self._levels[level] = []
        self._levels[level].append(task)

    def _join(self, tasks: Sequence[Task[Resource]]) -> Task[Resource]:
        store, part = self._store, self._parts.new()

        def join() -> Resource:
            sources = [task.result() for task in tasks]
            resource = self._parts.stored(compose(store, part, sources, self._scope, consume=True))
            if store.find_object(part.bucket, sources[0]["name"], None, self._scope) is None:
                self._parts.gone(sources)
            return resource

        return self._start(join)
