"""What the core does for an optional op that a plugin leaves out.

Each is written against `Filesystem`, so it uses whichever other ops the plugin does have.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from filesystem_api._files import MemoryRegion
from filesystem_api._status import Code, exception_for
from filesystem_api._tables import MemoryRegionOps
from filesystem_api._types import Capability, ListOptions, WriteOptions

if TYPE_CHECKING:
    from filesystem_api._filesystem import Filesystem

_FIRST_READ_BYTES = 64 << 10
_COPY_BYTES = 8 << 20
_DELETE_BATCH = 1000
_RECURSIVE = ListOptions(recursive=True)
_IN_MEMORY = MemoryRegionOps(cleanup=lambda data: None, data=memoryview)


def new_memory_region(fs: "Filesystem", path: str) -> MemoryRegion:
    with fs.new_random_access_file(path) as file:
        head = memoryview(bytearray(_FIRST_READ_BYTES))
        length, info = file.read(0, head)
        data = memoryview(bytearray(max(length, info.size)))
        data[:length] = head[:length]
        if length < info.size:
            length += file.read(length, data[length:], info.version).length
    _require_whole(fs, path, length, info.size)
    return MemoryRegion(_IN_MEMORY, data, fs.url(path))


def recursively_create_dir(fs: "Filesystem", path: str) -> None:
    missing = []
    path = path.rstrip("/")
    while path:
        with contextlib.suppress(FileNotFoundError):
            fs.stat(path + "/")
            break
        missing.append(path)
        path = path.rpartition("/")[0].rstrip("/")
    for directory in reversed(missing):
        try:
            fs.create_dir(directory)
        except FileExistsError:
            # Someone else made it meanwhile, unless what is in the way is a file.
            if not fs.stat(directory).is_directory:
                raise


def delete_files(fs: "Filesystem", paths: Sequence[str]) -> list[Exception | None]:
    failures: list[Exception | None] = []
    for path in paths:
        try:
            fs.delete_file(path)
            failures.append(None)
        except OSError as error:
            failures.append(error)
    return failures


def delete_recursively(fs: "Filesystem", path: str) -> None:
    if Capability.REAL_DIRECTORIES in fs.capabilities:
        # Not decided by `stat`, which would take a link to a directory for that directory.
        with contextlib.suppress(IsADirectoryError):
            fs.delete_file(path)
            return
    elif not fs.stat(path).is_directory:
        fs.delete_file(path)
        return
    files, directories = _tree(fs, path.rstrip("/"))
    failures: list[Exception | None] = []
    for start in range(0, len(files), _DELETE_BATCH):
        failures += fs.delete_files(files[start : start + _DELETE_BATCH])
    _raise_first(failures + _delete_dirs(fs, directories))


def copy_file(
    fs: "Filesystem", source: str, version: str | None, target: str, options: WriteOptions
) -> None:
    with fs.new_random_access_file(source) as reader:
        buffer = memoryview(bytearray(_FIRST_READ_BYTES))
        length, info = reader.read(0, buffer, version)
        if info.encoding:
            message = f"the plugin has no copy_file, which a {info.encoding}-encoded file needs"
            raise exception_for(Code.UNIMPLEMENTED, message, fs.url(source))
        with fs.new_writable_file(target, options._replace(size_hint=info.size)) as writer:
            writer.append(buffer[:length])
            copied = length
            buffer = memoryview(bytearray(min(_COPY_BYTES, max(0, info.size - copied))))
            while length and copied < info.size:
                length = reader.read(copied, buffer, info.version).length
                writer.append(buffer[:length])
                copied += length
            _require_whole(fs, source, copied, info.size)


def rename(fs: "Filesystem", source: str, target: str, overwrite: bool) -> None:
    """Copy everything before deleting anything, so that a failure loses nothing."""
    options = WriteOptions(exclusive=not overwrite)
    is_directory = fs.stat(source).is_directory
    if is_directory:
        source, target = source.rstrip("/"), target.rstrip("/")
    if not overwrite and _exists(fs, target):
        raise exception_for(Code.ALREADY_EXISTS, "the target exists", fs.url(target))
    if source == target:
        return
    if not is_directory:
        fs.copy_file(source, None, target, options)
        fs.delete_file(source)
        return
    if target.startswith(source + "/"):
        message = "cannot move a directory into itself"
        raise exception_for(Code.INVALID_ARGUMENT, message, fs.url(target))
    files, directories = _tree(fs, source)
    moved = {path: target + path[len(source) :] for path in (*files, *directories)}
    if not moved.keys().isdisjoint(moved.values()):
        message = "the target overlaps the directory being moved"
        raise exception_for(Code.INVALID_ARGUMENT, message, fs.url(target))
    implied = {path.rpartition("/")[0] for path in moved}
    for directory in reversed(directories):
        needed = Capability.REAL_DIRECTORIES in fs.capabilities or directory not in implied
        if needed and fs.plugin.filesystem.create_dir is not None:
            fs.recursively_create_dir(moved[directory])
    for path in files:
        fs.copy_file(path, None, moved[path], options)
    _raise_first([*fs.delete_files(files), *_delete_dirs(fs, directories)])


def _tree(fs: "Filesystem", root: str) -> tuple[list[str], list[str]]:
    """Return the files under `root`, and the directories, `root` included, deepest first."""
    files = []
    directories = {root}
    for entry in fs.list(root, _RECURSIVE):
        if not entry.is_directory:
            files.append(entry.path)
        directory = entry.path if entry.is_directory else entry.path.rpartition("/")[0]
        while len(directory) > len(root) and directory not in directories:
            directories.add(directory)
            directory = directory.rpartition("/")[0]
    return files, sorted(directories, key=len, reverse=True)


def _delete_dirs(fs: "Filesystem", directories: Sequence[str]) -> list[Exception | None]:
    failures: list[Exception | None] = []
    if fs.plugin.filesystem.delete_dir is not None:
        for directory in directories:
            try:
                fs.delete_dir(directory)
            except OSError as error:
                failures.append(error)
    return failures


def _raise_first(failures: Sequence[Exception | None]) -> None:
    # An implied directory goes with its last file, and whatever is gone needs no deleting.
    for failure in failures:
        if failure is not None and not isinstance(failure, FileNotFoundError):
            raise failure


def _exists(fs: "Filesystem", path: str) -> bool:
    try:
        fs.stat(path)
    except FileNotFoundError:
        return False
    return True


def _require_whole(fs: "Filesystem", path: str, length: int, size: int) -> None:
    if length != size:
        message = f"the file had {size} bytes, but {length} were read"
        raise exception_for(Code.VERSION_CHANGED, message, fs.url(path))
