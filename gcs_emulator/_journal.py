"""The changes made to a served folder, kept in a folder of their own.

Format 1 is `state.sqlite`, whose one table maps a kind, a bucket, a name and a generation to a JSON
value, and `data/`, which has a file for each object's bytes. No client's text is part of a path.
A data file is written before the row that names it and removed after it, so a server that is
killed leaves at worst a spare file, which the next one sweeps up.
"""

import json
import secrets
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gcs_emulator._content import Content, FileContent

FORMAT_VERSION = 1

Key = tuple[str, str, str, int]


class Journal:
    """Nothing is created before the first write. Methods raise OSError or sqlite3.Error."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.data = folder / "data"
        self._database: sqlite3.Connection | None = None
        if (folder / "state.sqlite").exists():
            self._open()

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            self.data.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self._folder / "state.sqlite", timeout=0)
            try:
                self._claim(database)
            except BaseException:
                database.close()
                raise
            self._database = database
        return self._database

    def _claim(self, database: sqlite3.Connection) -> None:
        try:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; BEGIN EXCLUSIVE"
            )
        except sqlite3.Error as error:
            busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another emulator is using it" if busy else error
            raise OSError(f"Cannot open {self._folder}: {cause}") from None
        with database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT_VERSION):
                known = f"this emulator reads format {FORMAT_VERSION}"
                raise OSError(f"{self._folder} has format {version}, but {known}")
            database.execute(
                "CREATE TABLE IF NOT EXISTS entries (kind, bucket, name, generation, value,"
                " PRIMARY KEY (kind, bucket, name, generation))"
            )
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def read(self, kind: str) -> Iterator[tuple[str, str, int, Any]]:
        """The bucket, name, generation and value of each entry of one kind."""
        if self._database:
            query = "SELECT bucket, name, generation, value FROM entries WHERE kind = ?"
            for bucket, name, generation, value in self._database.execute(query, [kind]):
                yield bucket, name, generation, json.loads(value)

    def write(self, entries: Mapping[Key, Any]) -> None:
        """Set these entries, all or none. The value None removes one."""
        with self._open() as database:
            database.executemany(
                "DELETE FROM entries WHERE kind = ? AND bucket = ? AND name = ? AND generation = ?",
                (key for key, value in entries.items() if value is None),
            )
            database.executemany(
                "REPLACE INTO entries VALUES (?, ?, ?, ?, ?)",
                ((*key, json.dumps(value)) for key, value in entries.items() if value is not None),
            )

    def save(self, content: Content) -> FileContent:
        """Copy an object's bytes to a new data file."""
        self._open()
        return content.write_to(self.data / secrets.token_hex(16))

    def sweep(self, keep: Collection[Path]) -> None:
        if self._database:
            for path in self.data.glob("*"):
                if path not in keep:
                    path.unlink()

    def clear(self) -> None:
        if self._database:
            with self._database:
                self._database.execute("DELETE FROM entries")
