"""Uploading in parallel parts, which the server then joins.

A compose takes 32 sources, so each run of 32 parts is joined into a larger part while the upload
goes on, each run of 32 of those likewise, and so on. Only the last compose touches the object.
"""

import dataclasses
import os
from collections.abc import Sequence

from filesystem_api import Code, StatusError
from gcsfs_plugin._chunks import Chunk
from gcsfs_plugin._client import Operation, Resource, succeeded
from gcsfs_plugin._errors import error_for
from gcsfs_plugin._parts import Parts
from gcsfs_plugin._publish import (
    MOST_SOURCES,
    compose,
    compose_request,
    joined,
    upload,
    verified,
)
from gcsfs_plugin._resources import APPENDS_KEY
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import ABSENT, FIELDS, Target
from gcsfs_plugin._tasks import Task
from gcsfs_plugin._upload import Upload

_MARKS_KEPT = 32
_MARKS_FORMAT = "v1"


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


def append(store: Store, target: Target, sources: Sequence[Resource]) -> None:
    """Add `sources` to the end of whichever generation is live, exactly once.

    The compose requires the generation that it extends, and starts over if another appender got
    there first. After a lost reply the bytes cannot tell our append from an equal one, so each
    leaves a random mark in the object's metadata, where the latest few are kept.
    """
    operation = Operation(store)
    mark = os.urandom(6).hex()
    marks_when_uncertain: list[str] | None = None
    while True:
        live = store.find_object(target.bucket, target.name)
        metadata = (live or {}).get("metadata") or {}
        marks = metadata.get(APPENDS_KEY, "").split()[1:]
        if mark in marks:
            return
        may_have_dropped_out = len(marks) == _MARKS_KEPT and marks_when_uncertain is not None
        if may_have_dropped_out and set(marks).isdisjoint(marks_when_uncertain or ()):
            raise StatusError(Code.UNKNOWN, "a reply was lost: the append may have happened")
        kept = " ".join([_MARKS_FORMAT, *[*marks, mark][-_MARKS_KEPT:]])
        extended = extension_of(live, target)
        fields = extended.fields | {
            "metadata": extended.fields.get("metadata", {}) | {APPENDS_KEY: kept}
        }
        extended = dataclasses.replace(extended, fields=fields)
        whole = [live, *sources] if live else sources
        reply = operation.send(compose_request(store, operation, extended, whole, extended.guard))
        if succeeded(reply):
            verified(store, target, joined(whole), reply.json())
            return
        if reply.status == 412 or (reply.status == 404 and _was_replaced(store, extended)):
            operation.back_off(StatusError(Code.ABORTED, "others keep changing the object"))
        elif reply.status == 404:
            raise error_for(reply)
        else:
            operation.retry(reply)
        if operation.uncertain and marks_when_uncertain is None:
            marks_when_uncertain = marks


def extension_of(live: Resource | None, target: Target) -> Target:
    """The target that replaces `live`, and keeps whatever `target` does not set."""
    if target.guard not in (None, live["generation"] if live else ABSENT):
        raise target.conflict()
    if live is None:
        return dataclasses.replace(target, guard=ABSENT)
    encoding = live.get("contentEncoding") or "identity"
    if encoding != (target.fields.get("contentEncoding") or "identity"):
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"the object's content encoding is {encoding}: to append, give the same"
            " content_encoding and write bytes in that form",
        )
    fields = {key: live[key] for key in FIELDS.values() if live.get(key)} | target.fields
    if metadata := (live.get("metadata") or {}) | target.fields.get("metadata", {}):
        fields["metadata"] = metadata
    key = target.kms_key_name or live.get("kmsKeyName", "").partition("/cryptoKeyVersions/")[0]
    return dataclasses.replace(
        target, fields=fields, kms_key_name=key or None, guard=live["generation"]
    )


def _was_replaced(store: Store, target: Target) -> bool:
    live = store.find_object(target.bucket, target.name)
    return (live["generation"] if live else ABSENT) != target.guard
