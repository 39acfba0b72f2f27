"""Reading ranges of one generation straight into the caller's buffer.

Whatever the server sends lands in that buffer, error pages too. So bytes count only once the
status, the generation, `Content-Range` and the number of bytes written all agree with what was
asked. A reply that breaks off is resumed at the missing byte, pinned to the generation it began.
"""

import re
from collections.abc import Callable

import pycurl

from filesystem_api import Code, FileInfo, ReadResult, StatusError
from gcsfs_plugin._client import Operation, succeeded
from gcsfs_plugin._http import Reply, Request
from gcsfs_plugin._resources import (
    check_generation,
    decode_crc32c,
    generation_gone,
    object_path,
    split,
    split_file,
)
from gcsfs_plugin._store import Store
from gcsfs_plugin._tasks import Scope

# Without this header the server would inflate a gzip object, and ignore the range.
_STORED_BYTES = (b"Accept-Encoding: gzip",)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,20})-(\d{1,20})|\*)/(\d{1,20})", re.ASCII)
# Shorter reads go through a buffer of this size, so that an error's text fits.
_SHORTEST_DIRECT_BYTES = 4096
_MOST_IGNORED_RANGES = 3
_DECODED_PIECE_BYTES = 1 << 20
_LARGEST_OFFSET = 2**62


class Reader:
    """The handle of the random-access table."""

    __slots__ = ("_path", "_scope", "_store")

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._path = path
        self._scope = Scope()

    def cleanup(self) -> None:
        pass

    def cancel(self) -> None:
        self._scope.cancel()

    def read(self, offset: int, out: memoryview, version: str | None) -> ReadResult:
        store, wanted = self._store, len(out)
        if not wanted or offset > _LARGEST_OFFSET:
            return ReadResult(0, self._stat(version))
        operation = Operation(store, self._scope)
        pinned, filled, ignored_ranges = version, 0, 0
        known: FileInfo | None = None
        while True:
            start, room = offset + filled, wanted - filled
            direct = room >= _SHORTEST_DIRECT_BYTES
            target = out[filled:] if direct else memoryview(bytearray(_SHORTEST_DIRECT_BYTES))
            span = b"%d-%d" % (start, offset + wanted - 1)
            timeout = store.options.read_timeout
            reply = operation.send(
                Request("GET", self._url(pinned), timeout, _STORED_BYTES, None, target, span, True)
            )
            status = reply.status
            generation = reply.header("x-goog-generation") or pinned
            if pinned is not None and (status == 404 or (status < 300 and generation != pinned)):
                if version is not None:
                    raise generation_gone(version)
                # The caller has seen nothing of the old generation, so the new one will do.
                operation.back_off(generation_gone(pinned), at_once=True)
                pinned, filled, known = None, 0, None
                continue
            if status == 416:
                info = known or self._past_the_end(reply, pinned)
                if info.size <= start:
                    return ReadResult(filled, info)
                pinned, known = info.version, info
                operation.back_off(_unusable("refused a range inside the object"), at_once=True)
                continue
            if status not in (200, 206):
                reply.failure = reply.failure or f"the server answered a read with {status}"
                operation.retry(reply)
                continue
            if _is_inflated(reply):
                raise StatusError(Code.TRANSCODED, "the server only sends this object inflated")
            first, length, size = _extent(reply)
            if known is None and (generation is None or size is None):
                known = self._stat(generation)
                if generation is None:  # These bytes may be older than that answer.
                    pinned = known.version
                    continue
            if size is None:
                assert known is not None
                length = size = known.size
            if status == 200 and start >= size:
                return ReadResult(filled, self._info(reply, generation, size, known))
            if first != start:
                ignored_ranges += 1
                if ignored_ranges >= _MOST_IGNORED_RANGES:
                    raise _unusable("does not honour the Range header")
                operation.back_off(_unusable("sent another range than was asked"), at_once=True)
                continue
            overflowed = reply.curl_code == pycurl.E_WRITE_ERROR
            if reply.length > length or (overflowed and length <= len(target)):
                operation.back_off(_unusable("sent more bytes than it announced"), at_once=True)
                continue
            count = min(reply.length, room)
            if not direct:
                out[filled : filled + count] = target[:count]
            filled += count
            if filled == wanted or start + count >= size:
                return ReadResult(filled, self._info(reply, generation, size, known))
            if count:
                pinned = generation
                operation.progressed()
            reply.failure = reply.failure or "the reply ended early"
            operation.retry(reply)

    def read_decoded(self, sink: Callable[[bytes], object], version: str | None) -> None:
        import gzip
        import tempfile
        import zlib

        store = self._store
        operation = Operation(store, self._scope)
        # An inflated reply cannot be resumed, so `sink` gets nothing until all of it is here.
        with tempfile.TemporaryFile(buffering=0) as spool:
            while True:
                spool.seek(0)
                spool.truncate()
                url, timeout = self._url(version), store.options.read_timeout
                reply = operation.send(Request("GET", url, timeout, _STORED_BYTES, out=spool))
                spool.seek(0)
                if reply.curl_code == pycurl.E_WRITE_ERROR:
                    raise StatusError(Code.RESOURCE_EXHAUSTED, "cannot write a temporary file")
                if version is not None and (
                    reply.status == 404 or reply.header("x-goog-generation") not in ("", version)
                ):
                    raise generation_gone(version)
                if succeeded(reply):
                    break
                reply.body = spool.read(_SHORTEST_DIRECT_BYTES)
                operation.retry(reply)
            encoded = reply.header("content-encoding") == "gzip"
            read = gzip.GzipFile(fileobj=spool, mode="rb").read if encoded else spool.read
            try:
                while piece := read(_DECODED_PIECE_BYTES):
                    self._scope.check()
                    sink(piece)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise StatusError(Code.DATA_LOSS, f"the gzip data is damaged: {error}") from None

    def _url(self, version: str | None) -> str:
        path = object_path(*split_file(self._path))
        url = f"{self._store.options.endpoint_url}/download/storage/v1{path}?alt=media"
        if version is None:
            return url
        check_generation(version)
        return f"{url}&generation={version}"

    def _stat(self, version: str | None) -> FileInfo:
        return self._store.stat_object(*split_file(self._path), version, self._scope)

    def _past_the_end(self, reply: Reply, pinned: str | None) -> FileInfo:
        size = _extent(reply)[2]
        generation = reply.header("x-goog-generation")
        if size is not None and generation:
            return self._info(reply, generation, size, None)
        if size == 0 and not self._may_be_zonal():
            # No bytes can be mixed up, so the generation is not worth a second request.
            return FileInfo(self._path, 0, version=pinned, crc32c=0)
        info = self._stat(pinned)
        return info._replace(size=max(info.size, size or 0)) if info.growing else info

    def _may_be_zonal(self) -> bool:
        layout = self._store.layouts.get(split(self._path)[0])
        return layout is not None and layout.zonal

    def _info(
        self, reply: Reply, generation: str | None, size: int, known: FileInfo | None
    ) -> FileInfo:
        get = reply.header
        if get("x-goog-storage-class") == "RAPID":
            info = self._store.stat_zonal(self._path, generation, self._scope)
            if info.growing or info.size != size:
                return info._replace(size=size, crc32c=None, growing=True)
            return info
        if known is not None:
            return known
        crc32c = decode_crc32c(get("x-goog-hash").partition("crc32c=")[2][:8])
        stored_as = get("x-goog-stored-content-encoding") or get("content-encoding")
        encoding = "gzip" if stored_as == "gzip" else None
        return FileInfo(self._path, size, False, generation, crc32c, encoding)


def _extent(reply: Reply) -> tuple[int | None, int, int | None]:
    """Where the reply says its body starts, how long that is, and the object's size."""
    get = reply.header
    if reply.status == 200:
        size = get("x-goog-stored-content-length") or get("content-length")
        return (0, int(size), int(size)) if size.isdecimal() and len(size) <= 20 else (0, 0, None)
    match = _CONTENT_RANGE.fullmatch(get("content-range"))
    if match is None:
        return None, 0, None
    first, last, total = match.groups()
    if first is None or int(last) >= int(total):
        return None, 0, int(total)
    return int(first), int(last) + 1 - int(first), int(total)


def _is_inflated(reply: Reply) -> bool:
    get = reply.header
    return get("x-goog-stored-content-encoding") == "gzip" and get("content-encoding") != "gzip"


def _unusable(what: str) -> StatusError:
    return StatusError(Code.UNAVAILABLE, f"the server {what}")
