"""The handle of the writable table: cuts a file into chunks and chooses how they travel.

A file that fits in one chunk is one request at `close`. A larger one goes up while it is being
written: in parallel parts where the bucket suits them, or else as one resumable stream. An append
is parts composed onto the object, or failing that the whole object written again.
"""

import dataclasses

from fastcrc.crc32 import iscsi as crc32c_of

from filesystem_api import Code, StatusError, WriteOptions, buffers
from gcsfs_plugin._appends import extension_of, marked_extension, marks_of, new_mark
from gcsfs_plugin._chunks import Chunk, WriteBudget
from gcsfs_plugin._client import Resource
from gcsfs_plugin._composed import ComposedUpload
from gcsfs_plugin._parts import FREELY_DELETED_CLASSES, suits_parts
from gcsfs_plugin._publish import Content, content_of, upload
from gcsfs_plugin._reader import Reader
from gcsfs_plugin._resumable import ResumableUpload
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import ABSENT, Target
from gcsfs_plugin._upload import Upload


class Writer:
    def __init__(
        self, store: Store, budget: WriteBudget, path: str, options: WriteOptions, appending: bool
    ) -> None:
        self._store = store
        self._budget = budget
        self._target = Target.parse(path, options)
        self._appending = appending and self._target.guard != ABSENT
        self._size = 0
        self._chunk = Chunk(budget, options.size_hint or 0)
        self._upload: Upload | None = None
        self._mark: str | None = None  # Of an append that writes the whole object again.

    def append(self, data: memoryview) -> None:
        if not data.nbytes:
            return
        self._target.check_size(self._size + data.nbytes)
        if self._appending and not self._size:
            self._start_appending()
        self._size += data.nbytes
        self._add(data.cast("B") if data.c_contiguous else memoryview(data.tobytes()))

    def flush(self) -> None:
        if self._upload is not None:
            self._upload.check()

    def close(self) -> None:
        if self._appending and not self._size:
            live = self._store.find_object(self._target.bucket, self._target.name)
            if live is not None and self._target.guard in (None, live["generation"]):
                return
            self._target = extension_of(None, self._target)
        try:
            if self._upload is None:
                upload(self._store, self._target, self._chunk.seal())
            else:
                self._upload.finish(self._chunk)
        except StatusError as error:
            if self._mark and error.code in (Code.ABORTED, Code.ALREADY_EXISTS):
                # What is in our way may be a later append on top of ours, whose reply was lost.
                live = self._store.find_object(self._target.bucket, self._target.name)
                if self._mark in marks_of(live):
                    self.abort()
                    return
            if not self._appending or error.code is not Code.ALREADY_EXISTS:
                raise
            if self._size:
                message = "someone else made the object meanwhile, so nothing was appended"
                raise StatusError(Code.ABORTED, message) from None

    def abort(self) -> None:
        if self._upload is not None:
            self._upload.abort()

    def cleanup(self) -> None:
        self._chunk.release()

    def _add(self, data: memoryview) -> None:
        self.flush()
        while data:
            if not self._chunk.room:
                if self._upload is None:
                    kind = ComposedUpload if self._suits_parts() else ResumableUpload
                    self._upload = kind(self._store, self._target)
                full, self._chunk = self._chunk, Chunk(self._budget, self._budget.chunk_bytes)
                self._upload.add(full)
                self._upload.check()
            room = self._chunk.room
            self._chunk.write(data[:room])
            data = data[room:]

    def _suits_parts(self) -> bool:
        target = self._target
        return (
            not target.single_stream
            and not (self._appending and self._store.options.append_mode == "replace")
            and target.fields.get("storageClass", "STANDARD") in FREELY_DELETED_CLASSES
            and suits_parts(self._store, target.bucket)
        )

    def _start_appending(self) -> None:
        store, asked = self._store, self._target
        live = store.find_object(asked.bucket, asked.name)
        self._target = extension_of(live, asked)
        # A compose needs all its sources in one storage class.
        joinable = (live or {}).get("storageClass", "STANDARD") in FREELY_DELETED_CLASSES
        if joinable and self._suits_parts():
            encrypted = dataclasses.replace(asked, kms_key_name=self._target.kms_key_name)
            self._upload = ComposedUpload(store, encrypted, appending=True)
            return
        self._mark = new_mark()
        self._target = marked_extension(live, asked, self._mark)
        if live is not None:
            self._copy(live)

    def _copy(self, live: Resource) -> None:
        """Start with the bytes that the object has now."""
        reader = Reader(self._store, f"{self._target.bucket}/{self._target.name}")
        size = content_of(live).size
        buffer = buffers.allocate(min(size, self._budget.chunk_bytes))
        offset = crc32c = 0
        while offset < size and (count := reader.read(offset, buffer, live["generation"]).length):
            crc32c = crc32c_of(buffer[:count], crc32c)
            self._add(buffer[:count])
            offset += count
        if not Content(offset, crc32c).matches(live):
            raise StatusError(Code.DATA_LOSS, "the bytes to append to did not match their CRC32C")
