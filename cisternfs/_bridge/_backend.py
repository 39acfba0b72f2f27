"""Reading any fsspec backend, through `info`, `ls` and `cat_file`.

fsspec has no way to read one version of a file. So a read is followed by an `info`, and its bytes
count only if the file still has the version that it had before.
"""

import contextlib
import datetime
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from cisternfs._bridge._instances import Instances
from filesystem_api import Code, FileInfo, ListOptions, ReadResult, StatusError, code_of

# Names for the content, best first. An ETag leads because listings have it too.
_CONTENT_KEYS = ("ETag", "etag", "blob_id", "sha", "VersionId", "version_id", "generation")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")
_MAX_REMEMBERED = 1024
# Backends raise these without an errno.
_CODES: dict[type[Exception], Code] = {
    FileNotFoundError: Code.NOT_FOUND,
    FileExistsError: Code.ALREADY_EXISTS,
    PermissionError: Code.PERMISSION_DENIED,
    IsADirectoryError: Code.IS_A_DIRECTORY,
    NotADirectoryError: Code.NOT_A_DIRECTORY,
    TimeoutError: Code.DEADLINE_EXCEEDED,
    ConnectionError: Code.UNAVAILABLE,
    NotImplementedError: Code.UNIMPLEMENTED,
}


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Turn whatever a backend raises into a status."""
    try:
        yield
    except StatusError:
        raise
    except Exception as error:
        code = next((c for kind, c in _CODES.items() if isinstance(error, kind)), code_of(error))
        raise StatusError(code, f"{type(error).__name__}: {error}") from error


def changed() -> StatusError:
    return StatusError(Code.VERSION_CHANGED, "the file was replaced or deleted")


def describe(path: str, record: Mapping[str, Any]) -> FileInfo:
    """Convert one of fsspec's `info` records."""
    if record["type"] == "directory":
        return FileInfo(path.rstrip("/") or path[:1], is_directory=True)
    if record.get("size") is None:
        raise StatusError(Code.FAILED_PRECONDITION, "the backend does not know the file's size")
    size = int(record["size"])
    time = next((record[key] for key in _TIME_KEYS if record.get(key)), None)
    if isinstance(time, datetime.datetime):
        time = time.timestamp()
    name = next((record[key] for key in _CONTENT_KEYS if record.get(key)), None)
    # Some backends quote an ETag in `info` and not in `ls`.
    version = str(name).strip('"') if name else None if time is None else f"{size}@{time}"
    mtime_ns = round(time * 1e6) * 1000 if isinstance(time, int | float) else None
    return FileInfo(path, size, version=version, mtime_ns=mtime_ns)


class Reader:
    def __init__(self, backend: "Backend", path: str) -> None:
        self._backend = backend
        self._path = path

    def cleanup(self) -> None:
        pass

    def read(self, offset: int, out: memoryview, version: str | None) -> ReadResult:
        data, info = self._backend.fetch(self._path, offset, len(out), version)
        expected = max(0, min(len(out), info.size - offset))
        if len(data) != expected:
            message = f"the backend gave {len(data)} bytes for a range of {expected}"
            raise StatusError(Code.DATA_LOSS, message)
        # Copied here, so that a request that outlives a Ctrl-C has no buffer of the caller's.
        out[:expected] = data
        return ReadResult(expected, info)


class Backend:
    """The filesystem handle. It has no lock: a race costs a request or a count, never bytes."""

    def __init__(self, scheme: str, backend: Any, options: Mapping[str, Any]) -> None:
        self._scheme = scheme
        self._instances = Instances(backend, options)
        self._calls_by_process = Counter[int]()
        self._last_read: dict[str, FileInfo] = {}

    def cleanup(self) -> None:
        """Backends close their own connections when they are collected."""

    def new_random_access_file(self, path: str) -> Reader:
        return Reader(self, path)

    def stat(self, path: str, version: str | None) -> FileInfo:
        info = self.find(path)
        if version is not None and (info is None or info.version != version):
            raise changed()
        if info is None:
            raise StatusError(Code.NOT_FOUND, "no such file or directory")
        return info

    def list(self, path: str, options: ListOptions) -> Iterator[FileInfo]:
        directory = path if not path or path.endswith("/") else path + "/"
        wanted = directory + options.prefix
        pending = [directory]
        while pending:
            for info in self.children(pending.pop()):
                matches = info.path.startswith(wanted)
                if matches:
                    yield info
                leads_there = matches or wanted.startswith(info.path + "/")
                if options.recursive and info.is_directory and leads_there:
                    pending.append(info.path + "/")

    def counters(self) -> Mapping[str, float]:
        """Calls to the backend, each of which is usually one request."""
        return {"requests": self._calls_by_process[os.getpid()]}

    @contextlib.contextmanager
    def calling(self, path: str) -> Iterator[tuple[Any, str]]:
        """Give the backend's instance for a path, and its own name for that path."""
        url = f"{self._scheme}://{path}"
        self._calls_by_process[os.getpid()] += 1
        with translated():
            fs = self._instances.for_url(url)
            yield fs, fs._strip_protocol(url)

    def find(self, path: str) -> FileInfo | None:
        """Describe the live file or directory, if there is one."""
        with self.calling(path) as (fs, name):
            try:
                fs.invalidate_cache(name)
                info = describe(path, fs.info(name))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return info if info.is_directory or not path.endswith("/") else None

    def children(self, directory: str) -> Iterator[FileInfo]:
        """List one level of a directory whose path is empty or ends in a slash."""
        with self.calling(directory) as (fs, name):
            fs.invalidate_cache(name)
            records = fs.ls(name, detail=True)
        # The directory itself may be there as a marker, and listing a file gives that file.
        inside = [record for record in records if record["name"].strip("/") != name.strip("/")]
        if not inside:
            self.stat(directory, None)
        for record in inside:
            yield describe(directory + record["name"].rstrip("/").rpartition("/")[2], record)

    def fetch(
        self, path: str, offset: int, size: int, version: str | None
    ) -> tuple[bytes, FileInfo]:
        """Return a range, cut at the end of the file, and the version that it is from."""
        info = self._last_read.get(path)
        if version is None or info is None or info.version != version or offset >= info.size:
            info = self.stat(path, version)
        if info.is_directory:
            raise StatusError(Code.IS_A_DIRECTORY, "is a directory")
        end = min(offset + size, info.size)
        if end <= offset:
            return b"", info
        try:
            with self.calling(path) as (fs, name):
                data = fs.cat_file(name, start=offset, end=end)
        except StatusError:
            self._confirm(info)  # A change is a likely cause, and the more useful error.
            raise
        self._confirm(info)
        if len(self._last_read) >= _MAX_REMEMBERED:
            self._last_read.clear()
        self._last_read[path] = info
        return data, info

    def _confirm(self, before: FileInfo) -> None:
        after = self.find(before.path)
        if after is None or (after.version, after.size) != (before.version, before.size):
            raise changed()
