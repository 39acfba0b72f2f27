"""sqlite://, a cisternfs plugin that keeps many files in one SQLite database.

The database is the first part of a path that ends in `.db`, and the first write creates it:

    pip install ./examples/python_plugin
    cisternfs cp model.safetensors sqlite:///tmp/models.db/gpt2/model.safetensors
    cisternfs plugins check sqlite:///tmp/models.db

As in an object store, a directory exists only through the files in it. Copying, renaming and
deleting a tree are left to the core's defaults.
"""

import contextlib
import os
import re
import sqlite3
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from filesystem_api import (
    Capability,
    Code,
    FileInfo,
    FilesystemOps,
    ListOptions,
    Plugin,
    RandomAccessFileOps,
    ReadResult,
    StatusError,
    WritableFileOps,
    WriteOptions,
)

_PATH = re.compile(r"(.*?\.db)(?:/|\Z)(.*)", re.DOTALL)
_FORMAT = 1
_CHUNK_BYTES = 1 << 18
_TABLES = (
    "CREATE TABLE files (name TEXT PRIMARY KEY, size INTEGER, version TEXT)",
    "CREATE TABLE chunks (name TEXT, start INTEGER, data BLOB, PRIMARY KEY (name, start))",
    f"PRAGMA user_version = {_FORMAT}",
)
# "0" is the character after "/", so this selects a directory's files by the index.
_BELOW = "SELECT * FROM files WHERE ?1 = '' OR (name > ?1 || '/' AND name < ?1 || '0')"

# Held while a connection is open. SQLite's must not cross a fork, so a fork waits for it too.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _split(path: str) -> tuple[str, str]:
    if not (match := _PATH.fullmatch(path)):
        raise StatusError(Code.INVALID_ARGUMENT, "no part of the path ends in .db")
    return match[1], match[2]


@contextlib.contextmanager
def _transaction(database: str, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """A database that does not exist yet reads as an empty one."""
    source = database if write or os.path.exists(database) else ":memory:"
    try:
        with _lock, contextlib.closing(sqlite3.connect(source, timeout=60)) as db, db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _TABLES:
                    db.execute(statement)
            if db.execute("PRAGMA user_version").fetchone() != (_FORMAT,):
                raise StatusError(Code.FAILED_PRECONDITION, "the database has another format")
            yield db
    except sqlite3.Error as error:
        raise StatusError(Code.UNKNOWN, str(error)) from error


def _file(db: sqlite3.Connection, path: str, version: str | None) -> FileInfo:
    row = db.execute("SELECT size, version FROM files WHERE name = ?", _split(path)[1:]).fetchone()
    if version is not None and (row is None or row[1] != version):
        raise StatusError(Code.VERSION_CHANGED, "the file was replaced or deleted")
    if row is None:
        raise StatusError(Code.NOT_FOUND, "no such file")
    return FileInfo(path, row[0], version=row[1])


def _delete(db: sqlite3.Connection, name: str) -> int:
    db.execute("DELETE FROM chunks WHERE name = ?", (name,))
    return db.execute("DELETE FROM files WHERE name = ?", (name,)).rowcount


class Reader:
    def __init__(self, path: str) -> None:
        self._path = path

    def cleanup(self) -> None:
        pass

    def read(self, offset: int, out: memoryview, version: str | None) -> ReadResult:
        database, name = _split(self._path)
        # One transaction, so the bytes belong to the version that is reported with them.
        with _transaction(database) as db:
            info = _file(db, self._path, version)
            query = "SELECT start, data FROM chunks WHERE name = ? AND start > ? AND start < ?"
            length = 0
            for start, data in db.execute(query, (name, offset - _CHUNK_BYTES, offset + len(out))):
                piece = memoryview(data)[max(0, offset - start) : offset + len(out) - start]
                out[max(0, start - offset) :][: len(piece)] = piece
                length += len(piece)
        return ReadResult(length, info)


class Writer:
    """Stages the bytes, so that the database is locked only while `close` copies them in."""

    def __init__(self, path: str, exclusive: bool) -> None:
        self._database, self._name = _split(path)
        if not self._name or self._name.endswith("/"):
            raise StatusError(Code.IS_A_DIRECTORY, "not a file's name")
        self._exclusive = exclusive
        self._staged = tempfile.TemporaryFile()  # noqa: SIM115 (closed by cleanup)

    def cleanup(self) -> None:
        self._staged.close()

    def append(self, data: memoryview) -> None:
        self._staged.write(data)
        self._staged.flush()  # Or a forked child would write the buffered bytes a second time.

    def close(self) -> None:
        name, size = self._name, self._staged.tell()
        self._staged.seek(0)
        with _transaction(self._database, write=True) as db:
            if _delete(db, name) and self._exclusive:
                raise StatusError(Code.ALREADY_EXISTS, "the file exists")  # This rolls back.
            db.execute("INSERT INTO files VALUES (?, ?, ?)", (name, size, uuid.uuid4().hex))
            chunks = (
                (name, at, self._staged.read(_CHUNK_BYTES)) for at in range(0, size, _CHUNK_BYTES)
            )
            db.executemany("INSERT INTO chunks VALUES (?, ?, ?)", chunks)

    def abort(self) -> None:
        pass


class Store:
    def __init__(self, options: Mapping[str, Any]) -> None:
        if options:
            raise StatusError(Code.INVALID_ARGUMENT, f"there are no options: {', '.join(options)}")

    def cleanup(self) -> None:
        pass

    def new_random_access_file(self, path: str) -> Reader:
        return Reader(path)

    def new_writable_file(self, path: str, options: WriteOptions) -> Writer:
        return Writer(path, options.exclusive)

    def stat(self, path: str, version: str | None) -> FileInfo:
        database, name = _split(path)
        with _transaction(database) as db:
            try:
                return _file(db, path, version)
            except StatusError:
                if version or not db.execute(_BELOW, (name.removesuffix("/"),)).fetchone():
                    raise
        return FileInfo(path.removesuffix("/"), is_directory=True)

    def list(self, path: str, options: ListOptions) -> Iterator[FileInfo]:
        database, name = _split(path.removesuffix("/"))
        with _transaction(database) as db:  # Nothing is yielded under the lock.
            rows = db.execute(_BELOW, (name,)).fetchall()
        if not rows:
            raise StatusError(Code.NOT_FOUND, "no such directory")
        directory = name and name + "/"
        children = set()
        for file, size, version in rows:
            if file.startswith(directory + options.prefix):
                child, slash, _ = file[len(directory) :].partition("/")
                if options.recursive or not slash:
                    yield FileInfo(f"{database}/{file}", size, version=version)
                elif child not in children:
                    children.add(child)
                    yield FileInfo(f"{database}/{directory}{child}", is_directory=True)

    def delete_file(self, path: str, version: str | None) -> None:
        database, name = _split(path)
        with _transaction(database, write=os.path.exists(database)) as db:
            _file(db, path, version)
            _delete(db, name)


plugin = Plugin(
    name="sqlite",
    schemes=("sqlite",),
    filesystem=FilesystemOps.of(Store),
    random_access_file=RandomAccessFileOps.of(Reader),
    writable_file=WritableFileOps.of(Writer),
    capabilities=Capability.VERSIONS,
    version="1.0",
)
