"""Objects stored with `Content-Encoding: gzip`, as their decoded bytes.

A gzip stream has no index and does not tell its decoded size, so the first read decodes all of it
into an unnamed temporary file, which lasts as long as a reader of that version. That file is
offered as a small plugin of its own, so seeks, ranges and transfers work as for any other.
"""

import collections
import os
import threading
import weakref
from collections.abc import Mapping
from typing import IO, Any

from cistern_cache import BlockCache, CacheSettings, Reader
from cisternfs._reader import FileReader
from filesystem_api import (
    Capability,
    Code,
    FileInfo,
    Filesystem,
    FilesystemOps,
    Plugin,
    RandomAccessFileOps,
    ReadResult,
    StatusError,
    code_of,
)

_IN_MEMORY_BYTES = 256 << 10
_STEP_BYTES = 1 << 20


def decoding_cache(stored: BlockCache) -> BlockCache:
    """Return a cache with the decoded form of the files in `stored`, by path and version."""
    plugin = Plugin(
        name="gzip",
        schemes=stored.backend.plugin.schemes,
        filesystem=FilesystemOps.of(_Decoder),
        random_access_file=RandomAccessFileOps.of(_DecodedFile),
        capabilities=Capability.VERSIONS,
    )
    settings = CacheSettings(
        max_bytes=0,
        stat_max_age_seconds=0,
        read_ahead_bytes=min(stored.settings.read_ahead_bytes, 8 << 20),
        max_connections=min(stored.settings.max_connections, 32),
    )
    return BlockCache(Filesystem(plugin, {"stored": stored}), settings)


class _Spool:
    """One version's decoded bytes. `lock` is held while they are decoded."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pid = os.getpid()
        self.size = 0
        self.content: bytes | IO[bytes] | None = None

    def fill(self, stored: Reader) -> None:
        import tempfile

        file = tempfile.TemporaryFile(prefix="cisternfs-")  # noqa: SIM115 (it outlives this call)
        close = weakref.finalize(self, file.close)
        _decode(stored, file)
        self.size = file.tell()
        file.seek(0)
        self.content = file if self.size > _IN_MEMORY_BYTES else file.read()
        if self.content is not file:
            close()

    def read(self, offset: int, out: memoryview) -> int:
        length = max(min(len(out), self.size - offset), 0)
        if isinstance(self.content, bytes):
            out[:length] = self.content[offset : offset + length]
            return length
        assert self.content is not None
        return os.preadv(self.content.fileno(), [out[:length]], offset)


def _decode(stored: Reader, target: IO[bytes]) -> None:
    import gzip
    import shutil
    import zlib

    try:
        with gzip.GzipFile(fileobj=FileReader(stored)) as decoded:
            shutil.copyfileobj(decoded, target, _STEP_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        message = f"its Content-Encoding is gzip, but it does not decode as that ({error})"
        raise StatusError(Code.DATA_LOSS, message) from error
    except OSError as error:
        if code_of(error) is not Code.TRANSCODED:
            raise
        target.seek(0)
        with stored.cache.backend.new_random_access_file(stored.path) as file:
            file.read_decoded(target.write, stored.version)


class _Decoder:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._stored: BlockCache = options["stored"]
        self._spools = weakref.WeakValueDictionary[tuple[str, str | None], _Spool]()
        self._latest = collections.deque[_Spool](maxlen=2)  # For a series of `cat_file` calls.

    def cleanup(self) -> None:
        pass

    def new_random_access_file(self, path: str) -> "_DecodedFile":
        return _DecodedFile(self, path)

    def stat(self, path: str, version: str | None) -> FileInfo:
        version = version or self._stored.stat(path).version
        spool = self._spools.setdefault((path, version), _Spool())
        if spool.content is None and spool.pid != os.getpid():  # Its decoder stayed in the parent.
            spool = self._spools[path, version] = _Spool()
        if spool.content is None:
            with spool.lock:
                if spool.content is None:
                    spool.fill(Reader(self._stored, path, version))
                    self._latest.append(spool)
        # A pinned reader keeps this record, and so the spool.
        return FileInfo(path, spool.size, version=version, details={"spool": spool})


class _DecodedFile:
    def __init__(self, decoder: _Decoder, path: str) -> None:
        self._decoder = decoder
        self._path = path

    def cleanup(self) -> None:
        pass

    def read(self, offset: int, out: memoryview, version: str | None) -> ReadResult:
        info = self._decoder.stat(self._path, version)
        assert info.details is not None
        return ReadResult(info.details["spool"].read(offset, out), info)
