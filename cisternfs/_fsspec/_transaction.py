"""fsspec's transactions, each belonging to one thread or task rather than to the filesystem."""

import collections
import contextlib
import contextvars
import os
from collections.abc import Mapping
from typing import Any, Self

import fsspec.transaction

from cisternfs._parallel import Crew
from cisternfs._writer import FileWriter

_WIDTH = 32

_running: contextvars.ContextVar[Mapping[int, "Transaction"]] = contextvars.ContextVar("running")


def running(fs: object) -> "Transaction | None":
    """Return the caller's transaction on `fs`. A forked child is not in its parent's."""
    found = _running.get({}).get(id(fs))
    return found if found and found._starts and found._pid == os.getpid() else None


class Transaction(fsspec.transaction.Transaction):  # type: ignore[misc]
    """Holds back files until it ends. An inner block joins it, and can fail by itself."""

    def __init__(self, fs: Any, **kwargs: Any) -> None:
        self.fs = fs
        self.files: collections.deque[FileWriter] = collections.deque()
        self._pid = os.getpid()
        self._starts: list[int] = []  # For each open block, how many files came before it.

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.complete(commit=kind is None)

    def start(self) -> None:
        self._starts.append(len(self.files))
        _running.set({**_running.get({}), id(self.fs): self})

    def complete(self, commit: bool = True) -> None:
        start = self._starts.pop() if self._starts else 0
        if commit and self._starts:
            return
        if not self._starts:
            _running.set({key: each for key, each in _running.get({}).items() if each is not self})
        files = [self.files.pop() for _ in range(len(self.files) - start)][::-1]
        with contextlib.ExitStack() as stack:
            for file in files:
                stack.callback(file.discard)  # Which does nothing once it is published.
            if commit and self._pid == os.getpid():
                _commit(files)


def _commit(files: list[FileWriter]) -> None:
    """Publish nothing if any write failed, and the last file after all others, as a manifest."""
    for file in files:
        file.finish()
    by_path = collections.defaultdict(list)
    for file in files[:-1]:
        by_path[file.path].append(file)
    Crew(_WIDTH).map(_commit_in_order, list(by_path.values()))
    _commit_in_order(files[-1:])


def _commit_in_order(files: list[FileWriter]) -> None:
    for file in files:
        file.commit()
