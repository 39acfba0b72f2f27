"""The values that cross the plugin boundary."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple


class Capability(enum.IntFlag):
    """What a plugin promises beyond the ops it fills in."""

    VERSIONS = 1
    """Every file has a content version, and a read pinned to one never gives other bytes."""
    CHECKSUMS = 2
    """`stat` gives the CRC32C of a finished file."""
    REAL_DIRECTORIES = 4
    """Directories exist apart from their files, and a file needs its parent to exist."""
    ATOMIC_RENAME = 8
    """Renaming a file happens in one step."""
    LOCAL = 16
    """Reading is as cheap as a cache hit, so the host keeps no copies."""


class FileInfo(NamedTuple):
    """What is known of a file or directory. `None` means not known."""

    path: str
    """Without the scheme and, for a directory, without a final slash."""
    size: int = 0
    """Stored bytes, before any decoding."""
    is_directory: bool = False
    version: str | None = None
    """Names the content: equal path and version mean equal bytes. Compared for equality only."""
    crc32c: int | None = None
    """Of all the stored bytes."""
    encoding: str | None = None
    """`"gzip"` if the stored bytes stand for their decoded form."""
    mtime_ns: int | None = None
    growing: bool = False
    """Bytes may still be appended under this version, so nothing about it may be cached."""
    details: Mapping[str, Any] | None = None
    """The store's own JSON-like record, from `stat` and `list`. Read-only."""


class ReadResult(NamedTuple):
    """The number of bytes read, and the version they came from."""

    length: int
    info: FileInfo


Range = tuple[int, memoryview]
"""An offset in a file, and the flat, writable byte buffer that the bytes from there go into."""


class ListOptions(NamedTuple):
    """What `list` yields for a directory."""

    recursive: bool = False
    """Every file at any depth, and at least the directories that no yielded path implies."""
    prefix: str = ""
    """Only entries whose path, relative to the directory, starts with this."""
    versions: bool = False
    """Older versions of files too, where the store keeps them."""


class WriteOptions(NamedTuple):
    """How a file is created."""

    exclusive: bool = False
    """Fail with ALREADY_EXISTS, at the latest on `close`, if the path is taken."""
    size_hint: int | None = None
    """The final size, if the caller knows it."""
    attributes: Mapping[str, Any] | None = None
    """JSON-like settings in the store's own terms. A store that has none ignores them."""
