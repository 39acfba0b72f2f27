"""The handle of the filesystem table. `filesystem_api.FilesystemOps` has the contracts."""

from collections.abc import Iterator, Mapping
from typing import Any

from filesystem_api import FileInfo, ListOptions
from gcsfs_plugin._listing import list_directory
from gcsfs_plugin._options import Options
from gcsfs_plugin._reader import Reader
from gcsfs_plugin._store import Store


class GcsFilesystem:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._store = Store(Options.parse(options))

    def cleanup(self) -> None:
        self._store.transport.close()

    def new_random_access_file(self, path: str) -> Reader:
        return Reader(self._store, path)

    def stat(self, path: str, version: str | None) -> FileInfo:
        info = self._store.stat(path, version)
        if info.growing:  # Its record lags behind its bytes, and a read tells the true size.
            read = Reader(self._store, path).read(0, memoryview(bytearray(1)), info.version)
            return info._replace(size=read.info.size)
        return info

    def list(self, path: str, options: ListOptions) -> Iterator[FileInfo]:
        return list_directory(self._store, path, options)

    def counters(self) -> Mapping[str, float]:
        transport = self._store.transport
        return {**transport.counts, "concurrency_limit": int(transport.limiter.limit)}
