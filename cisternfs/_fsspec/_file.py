"""The file that `open` returns for reading, and what it has in common with the one for writing."""

import functools
from collections.abc import Callable
from typing import Any

from fsspec.compression import compr

from cistern_cache import Reader
from cisternfs._fsspec._base import BaseFileSystem, Info
from cisternfs._reader import FileReader
from filesystem_api.buffers import writable_bytes


class FileAttributes:
    """What libraries expect of fsspec's files, and programs of gcsfs's."""

    fs: BaseFileSystem
    path: str
    tell: Callable[..., int]

    @property
    def loc(self) -> int:
        return self.tell()

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path.partition("/")[2]

    def url(self) -> str:
        return str(self.fs.url(self.path))


class ReadableFile(FileAttributes, FileReader):
    """A pickle keeps its version and its place."""

    def __init__(self, fs: BaseFileSystem, reader: Reader, block_size: int | None = None) -> None:
        super().__init__(reader)
        self.fs = fs
        self.path = self.name = reader.path
        self.blocksize = block_size or fs.blocksize

    @property
    def generation(self) -> str | None:
        return self._reader.info().version

    @functools.cached_property
    def details(self) -> Info:
        """What `fs.info` says of the version being read."""
        return self.fs._describe(self.fs._engine.files.stat(self.path, self.generation))

    def info(self) -> Info:
        return self.details

    def readuntil(self, char: bytes = b"\n", blocks: int | None = None) -> bytes:
        """Read up to and including `char`, or to the end."""
        data = bytearray()
        while ahead := self.peek(1):
            searched = max(len(data) - len(char) + 1, 0)
            data += ahead
            self._position += len(ahead)
            if (found := data.find(char, searched)) >= 0:
                self._position -= len(data) - found - len(char)
                return bytes(data[: found + len(char)])
        return bytes(data)

    @property
    def cache(self) -> Any:
        """fsspec's `blockcache` sets this, and expects reads to go through it from then on."""
        return vars(self).get("cache")

    @cache.setter
    def cache(self, cache: Any) -> None:
        vars(self)["cache"] = cache
        self.__class__ = _BlockCachedFile

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._reader.read_bytes(start, end)

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        reader = self._reader
        version = reader.version if reader.pin is None else self.generation
        decode = reader.decoded is not None
        return _reopen, (self.fs, self.path, version, decode, self.blocksize, self._position)

    def __repr__(self) -> str:
        return f"<cisternfs file {self._reader.url!r}>"


class _BlockCachedFile(ReadableFile):
    """A class apart, so that ordinary reads pay nothing for it."""

    @property
    def closed(self) -> bool:
        return not self._open

    @closed.setter
    def closed(self, closed: bool) -> None:
        self._open = not closed

    def read(self, length: int | None = -1) -> bytes:
        start = self.tell()
        data = self._fetch(start, None if length is None or length < 0 else start + length)
        self._position = start + len(data)
        return data

    read1 = read

    def readinto(self, buffer: Any, /) -> int:
        view = writable_bytes(buffer)
        data = _BlockCachedFile.read(self, len(view))
        view[: len(data)] = data
        return len(data)

    readinto1 = readinto

    def _fetch(self, start: int, end: int | None) -> bytes:
        if self.cache is None:
            return super()._fetch(start, end)
        end = self.size if end is None else min(end, self.size)
        return bytes(self.cache._fetch(start, end)) if start < end else b""


def _unless_decoded(gunzip: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    """`compression="gzip"` is already done for a file whose content encoding was its only gzip."""
    if isinstance(file, ReadableFile):
        reader = file._reader
        encoded = reader.cache.stat(reader.path, reader.version, complete=False).encoding
        if encoded and reader.decoded is not None and reader.read_bytes(0, 2) != b"\x1f\x8b":
            return file
    return gunzip(file, *args, **kwargs)


# `fsspec.open` decompresses by itself, without telling the filesystem.
compr["gzip"] = functools.partial(_unless_decoded, compr["gzip"])


def _reopen(
    fs: BaseFileSystem, path: str, version: str | None, decode: bool, block_size: int, position: int
) -> ReadableFile:
    file = ReadableFile(fs, fs._engine.open(path, version, decode=decode), block_size)
    file.seek(position)
    return file
