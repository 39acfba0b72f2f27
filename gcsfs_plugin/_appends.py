"""Extending an object exactly once.

After a lost reply the bytes cannot tell our append from an equal one, so each append leaves a
random mark in the object's metadata, where the latest few are kept.
"""

import dataclasses
import os
from collections.abc import Sequence

from filesystem_api import Code, StatusError
from gcsfs_plugin._client import Operation, Resource, succeeded
from gcsfs_plugin._errors import error_for
from gcsfs_plugin._publish import admitting_doubt, compose_request, joined, verified
from gcsfs_plugin._resources import APPENDS_KEY
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import ABSENT, FIELDS, Target

_MARKS_KEPT = 32
_MARKS_FORMAT = "v1"


def new_mark() -> str:
    return os.urandom(6).hex()


def marks_of(live: Resource | None) -> list[str]:
    text: str = ((live or {}).get("metadata") or {}).get(APPENDS_KEY, "")
    return text.split()[1:]


def marked_extension(live: Resource | None, target: Target, mark: str) -> Target:
    extended = extension_of(live, target)
    kept = " ".join([_MARKS_FORMAT, *[*marks_of(live), mark][-_MARKS_KEPT:]])
    metadata = extended.fields.get("metadata", {}) | {APPENDS_KEY: kept}
    return dataclasses.replace(extended, fields=extended.fields | {"metadata": metadata})


def append(store: Store, target: Target, sources: Sequence[Resource]) -> None:
    """Add `sources` to the end of whichever generation is live.

    The compose requires the generation that it extends, and starts over if another appender got
    there first.
    """
    operation = Operation(store)
    with admitting_doubt(operation, target):
        _append(store, operation, target, sources)


def _append(
    store: Store, operation: Operation, target: Target, sources: Sequence[Resource]
) -> None:
    mark = new_mark()
    marks_when_uncertain: list[str] | None = None
    while True:
        live = store.find_object(target.bucket, target.name)
        marks = marks_of(live)
        if mark in marks:
            return
        may_have_dropped_out = len(marks) == _MARKS_KEPT and marks_when_uncertain is not None
        if may_have_dropped_out and set(marks).isdisjoint(marks_when_uncertain or ()):
            raise StatusError(Code.UNKNOWN, "a reply was lost: the append may have happened")
        extended = marked_extension(live, target, mark)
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
