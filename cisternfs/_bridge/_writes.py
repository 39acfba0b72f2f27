"""Changing any fsspec backend.

A file is staged on the local disk and handed over in one `put_file`. fsspec's own writable files
publish whatever they hold when they are closed or collected, and few of them can abort.
"""

import contextlib
import os
import tempfile
import weakref

from cisternfs._bridge._backend import Backend
from filesystem_api import Code, ListOptions, StatusError, WriteOptions


class Writer:
    def __init__(self, backend: "WritableBackend", path: str, exclusive: bool) -> None:
        self._backend = backend
        self._path = path
        self._exclusive = exclusive
        # With the target's extension, from which backends guess the content type.
        suffix = os.path.splitext(path)[1][:16]
        self._descriptor, self._staging = tempfile.mkstemp(suffix, "cisternfs-upload-")
        self._remove = weakref.finalize(self, _remove, self._descriptor, self._staging, os.getpid())

    def cleanup(self) -> None:
        self._remove()

    def append(self, data: memoryview) -> None:
        with open(self._descriptor, "ab", closefd=False) as file:
            file.write(data)

    def close(self) -> None:
        self._backend.upload(self._staging, self._path, self._exclusive)

    def abort(self) -> None:
        """The store has seen nothing."""


def _remove(descriptor: int, path: str, owner: int) -> None:
    os.close(descriptor)
    if owner == os.getpid():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class WritableBackend(Backend):
    """There is no appending: fsspec's would lose what another writer adds meanwhile."""

    def new_writable_file(self, path: str, options: WriteOptions) -> Writer:
        if not path or path.endswith("/"):
            raise StatusError(Code.IS_A_DIRECTORY, "a file's name cannot end in a slash")
        return Writer(self, path, options.exclusive)

    def create_dir(self, path: str) -> None:
        if self.find(path.rstrip("/") + "/") is not None:
            raise StatusError(Code.ALREADY_EXISTS, "the directory exists")
        self.make_directory(path.rstrip("/"))

    def delete_file(self, path: str, version: str | None) -> None:
        # Asked first, since some backends report no missing file, and some delete directories.
        if self.stat(path, version).is_directory and not self.is_link(path):
            raise StatusError(Code.IS_A_DIRECTORY, "is a directory")
        with self.calling(path) as (fs, name):
            fs.rm_file(name)

    def delete_dir(self, path: str) -> None:
        if next(self.list(path, ListOptions()), None) is not None:
            raise StatusError(Code.DIRECTORY_NOT_EMPTY, "the directory is not empty")
        self.remove_directory(path.rstrip("/"))

    def upload(self, local_path: str, path: str, exclusive: bool) -> None:
        if exclusive and self.find(path) is not None:
            raise StatusError(Code.ALREADY_EXISTS, "the file exists")
        with self.calling(path) as (fs, name):
            fs.put_file(local_path, name)

    def is_link(self, path: str) -> bool:
        """Of what `stat` calls a directory. Backends follow links there, and not in listings."""
        parent, slash, name = path.rpartition("/")
        with contextlib.suppress(StatusError):
            entries = self.children(parent + slash) if name else ()
            return any(each.path == path and not each.is_directory for each in entries)
        return False

    def make_directory(self, path: str) -> None:
        with self.calling(path) as (fs, name):
            fs.mkdir(name, create_parents=False)

    def remove_directory(self, path: str) -> None:
        with self.calling(path) as (fs, name):
            fs.rmdir(name)
