"""Uploading as one resumable stream: slower than parts, but it needs only the right to create.

The server may keep any part of a chunk, so the next request always starts from what it says it
has. The session's URL is a credential, and appears in no message.
"""

import contextlib
import re

from fastcrc.crc32 import iscsi as crc32c_of

from filesystem_api import Code, StatusError
from gcsfs_plugin._chunks import ALIGNMENT, Chunk
from gcsfs_plugin._client import Operation, succeeded
from gcsfs_plugin._errors import HttpError
from gcsfs_plugin._http import Headers, Reply
from gcsfs_plugin._publish import (
    UPLOAD_API,
    Content,
    damage_in,
    hash_header,
    retry_write,
    verified,
)
from gcsfs_plugin._resources import bucket_path
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import DEFAULT_TYPE, Target
from gcsfs_plugin._tasks import Task
from gcsfs_plugin._upload import Upload

_INCOMPLETE = 308
_STORED = re.compile(r"bytes=0-(\d{1,20})", re.ASCII)
_CANCEL_SECONDS = 5.0


class ResumableUpload(Upload):
    def __init__(self, store: Store, target: Target) -> None:
        super().__init__(store, target)
        self._session: str | None = None
        self._offset = self._crc32c = 0
        self._sending: Task[None] | None = None

    def add(self, chunk: Chunk, last: bool = False) -> None:
        if self._sending is not None:
            self._result(self._sending)
        data = chunk.seal()
        self._sending = self._start(lambda: self._send(data, last), chunk)

    def finish(self, chunk: Chunk) -> None:
        self.add(chunk, last=True)
        assert self._sending is not None
        self._result(self._sending)

    def _clean_up(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            operation = Operation(self._store)
            operation.deadline_seconds = min(operation.deadline_seconds, _CANCEL_SECONDS)
            with contextlib.suppress(StatusError):  # An open session is free, and expires.
                operation.call("DELETE", session, b"", accept=(499,))

    def _open(self) -> str:
        store, target = self._store, self._target
        query = {
            "uploadType": "resumable",
            "name": target.name,
            "predefinedAcl": target.acl,
            "kmsKeyName": target.kms_key_name,
            "ifGenerationMatch": target.guard,
        }
        url = store.url(bucket_path(target.bucket) + "/o", query, UPLOAD_API)
        resource = {"contentType": DEFAULT_TYPE, **target.fields, "name": target.name}
        operation = Operation(store, self._scope)
        while not succeeded(reply := operation.send(operation.request("POST", url, resource))):
            self._retry(operation, reply)
        if not (session := reply.header("location")):
            raise StatusError(Code.INTERNAL, "the server did not start a resumable upload")
        return session

    def _send(self, data: memoryview, last: bool) -> None:
        start, end = self._offset, self._offset + len(data)
        self._crc32c = crc32c_of(data, self._crc32c)
        operation = Operation(self._store, self._scope)
        total = str(end) if last else "*"
        checksum: Headers = (hash_header(self._crc32c),) if last else ()
        stored, unsure = start, False
        while True:
            self._session = self._session or self._open()
            # Starting at a boundary keeps the length aligned; the server skips what it has.
            first = end if unsure or stored == end else stored - stored % ALIGNMENT
            span = f"{first}-{end - 1}" if first < end else "*"
            headers = (f"Content-Range: bytes {span}/{total}".encode(), b"Content-Type:", *checksum)
            body = data[first - start :]
            reply = operation.send(operation.request("PUT", self._session, body, headers))
            if succeeded(reply):
                self._session = None
                if not last:
                    raise StatusError(Code.DATA_LOSS, "the server ended the upload early")
                verified(self._store, self._target, Content(end, self._crc32c), reply.json())
                return
            if reply.status in (404, 410):
                self._session = None
                lost = StatusError(Code.ABORTED, "the upload's session has expired")
                if start:
                    raise lost
                operation.back_off(lost)
                stored, unsure = 0, False
            elif reply.status != _INCOMPLETE:
                self._retry(operation, reply)
                unsure = True
            else:
                before, stored = stored, _stored_bytes(reply)
                if not start <= stored <= end:
                    raise StatusError(Code.DATA_LOSS, "the server lost bytes that it had accepted")
                if stored == end and not last:
                    self._offset = end
                    return
                if stored > before:
                    operation.progressed()
                elif not unsure:
                    operation.back_off(StatusError(Code.UNAVAILABLE, "the server takes no bytes"))
                unsure = False

    def _retry(self, operation: Operation, reply: Reply) -> None:
        if error := damage_in(reply):
            raise error
        try:
            retry_write(self._store, operation, self._target, reply)
        except HttpError as refusal:
            if refusal.status == 412 and self._target.guard is not None:
                raise self._target.conflict() from None
            raise


def _stored_bytes(reply: Reply) -> int:
    match = _STORED.fullmatch(reply.header("range"))
    return int(match[1]) + 1 if match else 0
