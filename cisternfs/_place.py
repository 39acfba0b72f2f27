"""A URL or local path as someone gave it, with the filesystem that serves it."""

import os
from collections.abc import Mapping
from typing import Any

from cisternfs._fsspec._schemes import filesystem_for
from filesystem_api import Capability, Code, FileInfo, exception_for, split_url

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# Where a path starts with a bucket, which only an explicit request should make or delete.
_BUCKET_SCHEMES = ("gs", "s3", "s3a", "abfs", "az")


class Place:
    def __init__(self, url: AnyPath, storage_options: Mapping[str, Any] | None = None) -> None:
        self.url = os.fsdecode(url)
        self.fs, self.path = filesystem_for(self.url, storage_options)
        self.engine = self.fs._engine
        self.files = self.engine.files
        self.has_real_directories = Capability.REAL_DIRECTORIES in self.files.capabilities
        self.has_buckets = self.files.plugin.schemes[0] in _BUCKET_SCHEMES
        scheme, rest = split_url(self.url.removeprefix("cistern::"))
        self._head = self.url[: len(self.url) - len(rest)] if scheme else ""

    def url_of(self, path: str) -> str:
        """Spell another path of this filesystem the way that this one was spelled."""
        return self._head + path

    def is_bucket(self, path: str) -> bool:
        return self.has_buckets and "/" not in path.strip("/")

    def look(self, path: str) -> FileInfo | None:
        """Return the type and size of what is at a path, if anything is."""
        return self.fs._glance(path, None)

    def error(self, code: Code, message: str) -> OSError:
        return exception_for(code, message, self.url)
