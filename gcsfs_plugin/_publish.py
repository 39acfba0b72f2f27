"""Requests that create a generation, repeated so that they create exactly one.

An attempt that seems to fail may have been carried out. A write with a precondition is simply sent
again, and if that is refused we look whether the object in the way is our own. A write without one
looks first, and from then on requires the generation that it saw. Every attempt also carries the
same idempotency token, to which GCS usually replays its first answer.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fastcrc.crc32 import iscsi as crc32c_of

from filesystem_api import Code, StatusError, combine_crc32c
from gcsfs_plugin._client import Operation, Resource, succeeded, to_json
from gcsfs_plugin._errors import HttpError, error_for, explanation
from gcsfs_plugin._http import Headers, Reply, Request
from gcsfs_plugin._resources import (
    PART_PREFIX,
    bucket_path,
    decode_crc32c,
    encode_crc32c,
    object_path,
    time_ns,
)
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import ABSENT, DEFAULT_TYPE, FIELDS, Target
from gcsfs_plugin._tasks import Scope

MOST_SOURCES = 32
UPLOAD_API = "/upload/storage/v1"
_MOST_DAMAGED_ATTEMPTS = 3
_COMPARED_FIELDS = set(FIELDS.values()) - {"storageClass", "customTime", "contentType"}


class Content(NamedTuple):
    """What an object's bytes should come to."""

    size: int = 0
    crc32c: int | None = 0

    def then(self, following: "Content") -> "Content":
        size = self.size + following.size
        if self.crc32c is None or following.crc32c is None:
            return Content(size, None)
        return Content(size, combine_crc32c(self.crc32c, following.crc32c, following.size))

    def matches(self, resource: Resource) -> bool:
        stored = content_of(resource)
        unknown = stored.crc32c is None or self.crc32c is None
        return stored.size == self.size and (unknown or stored.crc32c == self.crc32c)


def content_of(resource: Resource) -> Content:
    return Content(int(resource.get("size", 0)), decode_crc32c(resource.get("crc32c")))


def idempotency_token() -> bytes:
    return b"X-Goog-Gcs-Idempotency-Token: " + os.urandom(16).hex().encode()


def upload(store: Store, target: Target, data: memoryview, scope: Scope | None = None) -> Resource:
    """Store `data` with one request."""
    crc32c = crc32c_of(data)
    body: bytes | memoryview = data
    headers: Headers
    query = {"name": target.name, "predefinedAcl": target.acl, "kmsKeyName": target.kms_key_name}
    media_type = f"Content-Type: {target.fields.get('contentType', DEFAULT_TYPE)}".encode()
    if target.fields.keys() <= {"contentType"}:
        query["uploadType"] = "media"
        headers = (media_type, hash_header(crc32c))
    else:
        query["uploadType"] = "multipart"
        boundary = os.urandom(16).hex().encode()
        headers = (b"Content-Type: multipart/related; boundary=" + boundary,)
        resource = {**target.fields, "name": target.name, "crc32c": encode_crc32c(crc32c)}
        json_type = b"Content-Type: application/json; charset=UTF-8"
        first, last = b"--" + boundary, b"--" + boundary + b"--"
        body = b"\r\n".join(
            (first, json_type, b"", to_json(resource), first, media_type, b"", data, last)
        )

    def request(operation: Operation, generation: str | None) -> Request:
        guarded = {**query, "ifGenerationMatch": generation}
        url = store.url(bucket_path(target.bucket) + "/o", guarded, UPLOAD_API)
        return operation.request("POST", url, body, headers)

    return publish(store, target, Content(len(data), crc32c), request, scope)


def compose(
    store: Store,
    target: Target,
    sources: Sequence[Resource],
    scope: Scope | None = None,
    *,
    consume: bool = False,
) -> Resource:
    """Join up to `MOST_SOURCES` objects. `consume` deletes them, without a soft-deleted copy."""

    def request(operation: Operation, generation: str | None) -> Request:
        return compose_request(store, operation, target, sources, generation, consume=consume)

    return publish(store, target, joined(sources), request, scope)


def compose_request(
    store: Store,
    operation: Operation,
    target: Target,
    sources: Sequence[Resource],
    generation: str | None,
    *,
    consume: bool = False,
) -> Request:
    query = {
        "destinationPredefinedAcl": target.acl,
        "kmsKeyName": target.kms_key_name,
        "ifGenerationMatch": generation,
    }
    body: dict[str, Any] = {
        "sourceObjects": [{"name": s["name"], "generation": s["generation"]} for s in sources],
        "destination": {"contentType": DEFAULT_TYPE, **target.fields},
    }
    if consume:
        body["deleteSourceObjects"] = True
    url = store.url(object_path(target.bucket, target.name) + "/compose", query)
    return operation.request("POST", url, body)


def joined(sources: Sequence[Resource]) -> Content:
    content = Content()
    for source in sources:
        content = content.then(content_of(source))
    return content


def publish(
    store: Store,
    target: Target,
    content: Content,
    request: Callable[[Operation, str | None], Request],
    scope: Scope | None = None,
) -> Resource:
    """Repeat `request(operation, generation to replace)` until it has made `target`, once.

    Returns the new resource, or the reply of a rewrite that is not done.
    """
    operation = Operation(store, scope)
    with admitting_doubt(operation, target):
        return _publish(store, operation, target, content, request)


@contextlib.contextmanager
def admitting_doubt(operation: Operation, target: Target) -> Iterator[None]:
    """If the server stays out of reach after a lost reply, say that the write may stand."""
    try:
        yield
    except StatusError as error:
        unreachable = error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)
        if unreachable and operation.uncertain and not target.name.startswith(PART_PREFIX):
            error.message += "; the write may have been carried out"
        raise


def _publish(
    store: Store,
    operation: Operation,
    target: Target,
    content: Content,
    request: Callable[[Operation, str | None], Request],
) -> Resource:
    token, generation = idempotency_token(), target.guard
    started, damaged = time.monotonic(), 0
    while True:
        attempt = request(operation, generation)
        attempt.headers += (token,)
        reply = operation.send(attempt)
        if succeeded(reply):
            document = reply.json()
            if document.get("done") is False:
                return document
            return verified(store, target, content, document.get("resource", document))
        if error := damage_in(reply):
            damaged, token = damaged + 1, idempotency_token()
            if damaged == _MOST_DAMAGED_ATTEMPTS:
                raise error
            operation.back_off(error, at_once=True)
            continue
        refused = reply.status in (404, 412)
        if not refused:
            retry_write(store, operation, target, reply)
        if operation.uncertain and (refused or target.guard is None):
            live, age_seconds = _look(store, target, operation.scope)
            if (
                live
                and age_seconds <= time.monotonic() - started
                and _is_ours(live, target, content)
            ):
                return live
            if live is not None and target.guard is None:
                generation = live.get("generation", ABSENT)
                if reply.status == 412:
                    token = idempotency_token()
                    operation.back_off(target.conflict(), at_once=True)
                    continue
        if refused:
            guarded = reply.status == 412 and target.guard is not None
            raise target.conflict() if guarded else error_for(reply)


def retry_write(store: Store, operation: Operation, target: Target, reply: Reply) -> None:
    """As `Operation.retry`, but says so if the cause is a zonal bucket."""
    try:
        operation.retry(reply)
    except HttpError as error:
        if error.status in (400, 405, 501):
            refuse_zonal(store, target.bucket)
        raise


def refuse_zonal(store: Store, bucket: str) -> None:
    if store.layout(bucket).zonal:
        raise StatusError(
            Code.UNIMPLEMENTED,
            f"{bucket} is a zonal bucket, which cisternfs can read but not write: that needs gRPC",
        )


def verified(store: Store, target: Target, content: Content, resource: Resource) -> Resource:
    """Return the resource that a write was answered with, if it describes `content`."""
    if "crc32c" not in resource:
        try:
            found = store.find_object(target.bucket, target.name, resource.get("generation"))
            resource = found or resource
        except HttpError as error:
            if store.meaning(error.status) != 403:
                raise
    if not content.matches(resource):
        raise StatusError(
            Code.DATA_LOSS, "the stored object's size or CRC32C differs from what was written"
        )
    return resource


def damage_in(reply: Reply) -> StatusError | None:
    """The error, if the server refused an upload because its bytes changed on the way."""
    # Only the text sets this 400 apart from the others.
    if reply.status == 400 and "crc32c" in (text := explanation(reply)).lower():
        return StatusError(Code.DATA_LOSS, f"the upload was damaged on its way: {text}")
    return None


def hash_header(crc32c: int) -> bytes:
    return f"X-Goog-Hash: crc32c={encode_crc32c(crc32c)}".encode()


def _look(store: Store, target: Target, scope: Scope) -> tuple[Resource | None, float]:
    """The live resource (empty if there is none, `None` if we may not know) and its least age."""
    from email.utils import parsedate_to_datetime

    url = store.url(object_path(target.bucket, target.name))
    reply = Operation(store, scope).call("GET", url, accept=(403, 404))
    if reply.status != 200:
        return {} if reply.status == 404 else None, 0
    live = reply.json()
    try:  # The server's clock, since ours may be wrong.
        now = parsedate_to_datetime(reply.header("date")).timestamp()
    except ValueError:
        now = time.time()
    return live, now - (time_ns(live.get("timeCreated")) or 0) / 1e9 - 0.002


def _is_ours(live: Resource, target: Target, content: Content) -> bool:
    # Empty objects made exclusively are locks. They all look alike, and two owners are worse
    # than none. An empty marker of a directory serves whoever made it.
    if target.guard == ABSENT and not content.size and not target.name.endswith("/"):
        return False
    return (
        content.matches(live)
        and live.get("contentType", DEFAULT_TYPE) == target.fields.get("contentType", DEFAULT_TYPE)
        and all((live.get(key) or None) == target.fields.get(key) for key in _COMPARED_FIELDS)
    )
