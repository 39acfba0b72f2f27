"""The plugin boundary: op tables below it, `Filesystem` and exceptions above it."""

from filesystem_api._crc32c import combine_crc32c
from filesystem_api._files import MemoryRegion, RandomAccessFile, WritableFile
from filesystem_api._filesystem import Filesystem
from filesystem_api._registry import Registration, Registry, registry, split_url
from filesystem_api._status import (
    Code,
    DataLossError,
    ObjectChangedError,
    PluginError,
    StatusError,
    UnknownSchemeError,
    code_of,
    exception_for,
)
from filesystem_api._tables import (
    ABI_VERSION,
    API_VERSION,
    FilesystemOps,
    MemoryRegionOps,
    Plugin,
    RandomAccessFileOps,
    WritableFileOps,
    get_include,
)
from filesystem_api._types import (
    Capability,
    FileInfo,
    ListOptions,
    Range,
    ReadResult,
    WriteOptions,
)

__all__ = [
    "ABI_VERSION",
    "API_VERSION",
    "Capability",
    "Code",
    "DataLossError",
    "FileInfo",
    "Filesystem",
    "FilesystemOps",
    "ListOptions",
    "MemoryRegion",
    "MemoryRegionOps",
    "ObjectChangedError",
    "Plugin",
    "PluginError",
    "RandomAccessFile",
    "RandomAccessFileOps",
    "Range",
    "ReadResult",
    "Registration",
    "Registry",
    "StatusError",
    "UnknownSchemeError",
    "WritableFile",
    "WritableFileOps",
    "WriteOptions",
    "code_of",
    "combine_crc32c",
    "exception_for",
    "get_include",
    "registry",
    "split_url",
]
