"""An object's bytes. They never change, so replies, copies and composites share them."""

import base64
import hashlib
import mmap
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from fastcrc import crc32

from gcs_emulator._http import ApiError, Piece

_MAX_JOINED_BYTES = 64 << 30
_SMALL_PIECE_BYTES = 256 << 10


class Content:
    """A sequence of buffers, with checksums computed on first use."""

    __slots__ = ("_crc32c", "_md5", "_pieces", "size")

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = tuple(pieces)
        self._crc32c: str | None = None
        self._md5: str | None = None
        self.size = sum(map(len, self._pieces))

    @staticmethod
    def joined(sources: Sequence["Content"]) -> "Content":
        """The sources end to end. Small pieces are merged, or appends would pile them up."""
        if sum(source.size for source in sources) > _MAX_JOINED_BYTES:
            raise ApiError(400, f"The emulator assembles at most {_MAX_JOINED_BYTES >> 30} GiB")
        given = (piece for source in sources for piece in source.pieces())
        pieces: list[Piece] = []
        for small, run in groupby(given, lambda piece: len(piece) < _SMALL_PIECE_BYTES):
            members = list(run)
            pieces += [b"".join(members)] if small else members
        return Content(pieces)

    def pieces(self) -> Sequence[Piece]:
        return self._pieces

    def slice(self, start: int, stop: int) -> list[Piece]:
        """Views of the bytes from `start` up to `stop`."""
        views: list[Piece] = []
        for piece in self.pieces():
            if stop <= 0:
                break
            if start < len(piece):
                views.append(memoryview(piece)[max(start, 0) : stop])
            start -= len(piece)
            stop -= len(piece)
        return views

    def write_to(self, path: Path) -> "FileContent":
        """Copy the bytes to a new file, keeping the checksums already known."""
        with path.open("xb") as file:
            file.writelines(self.pieces())
        copy = FileContent(path, self.size)
        copy._crc32c, copy._md5 = self._crc32c, self._md5
        return copy

    def corrupted(self) -> "Content":
        """A copy with the middle byte inverted."""
        middle = self.size // 2
        wrong = bytes(byte ^ 0xFF for byte in b"".join(self.slice(middle, middle + 1)))
        return Content([*self.slice(0, middle), wrong, *self.slice(middle + 1, self.size)])

    def crc32c(self) -> str:
        if self._crc32c is None:
            value = 0
            for piece in self.pieces():
                value = crc32.iscsi(piece, value)
            self._crc32c = base64.b64encode(value.to_bytes(4, "big")).decode()
        return self._crc32c

    def md5(self) -> str:
        if self._md5 is None:
            digest = hashlib.md5(usedforsecurity=False)
            for piece in self.pieces():
                digest.update(piece)
            self._md5 = base64.b64encode(digest.digest()).decode()
        return self._md5


class FileContent(Content):
    """A file, mapped for each use so that a large folder holds no descriptors."""

    __slots__ = ("path",)

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(())
        self.path = path
        self.size = size

    def pieces(self) -> Sequence[Piece]:
        if not self.size:
            return ()
        try:
            with self.path.open("rb") as file:
                return [memoryview(mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ))]
        except (OSError, ValueError) as error:
            raise ApiError(503, f"Cannot read {self.path}: {error}") from error
