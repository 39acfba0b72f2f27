"""The file that `open` returns for reading."""

import functools
from typing import Any

from cistern_cache import Reader
from cisternfs._fsspec._base import BaseFileSystem, Info
from cisternfs._reader import FileReader


class ReadableFile(FileReader):
    """Has the attributes that libraries expect of fsspec's files. A pickle keeps its place."""

    def __init__(self, fs: BaseFileSystem, reader: Reader, block_size: int | None = None) -> None:
        super().__init__(reader)
        self.fs = fs
        self.path = self.name = reader.path
        self.blocksize = block_size or fs.blocksize

    @property
    def loc(self) -> int:
        return self._position

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    @property
    def generation(self) -> str | None:
        return self._reader.info().version

    @functools.cached_property
    def details(self) -> Info:
        """What `fs.info` says of the version being read."""
        return self.fs._describe(self.fs._engine.files.stat(self.path, self.generation))

    def info(self) -> Info:
        return self.details

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        reader = self._reader
        version = reader.version if reader.pin is None else self.generation
        decode = reader.decoded is not None
        return _reopen, (self.fs, self.path, version, decode, self.blocksize, self._position)

    def __repr__(self) -> str:
        return f"<cisternfs file {self._reader.url!r}>"


def _reopen(
    fs: BaseFileSystem, path: str, version: str | None, decode: bool, block_size: int, position: int
) -> ReadableFile:
    file = ReadableFile(fs, fs._engine.open(path, version, decode=decode), block_size)
    file.seek(position)
    return file
