"""Remembered `stat` results and listings. `LOCK` guards everything here.

Only what exists is remembered, so nothing is ever "not found" from memory. An answer's age counts
from when it was asked for, and one that was on its way during a local write is not remembered.
Plain ordered dicts, because a Ctrl-C between any two statements leaves them usable.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from cistern_cache._settings import CacheSettings
from cistern_cache._store import Key
from filesystem_api import FileInfo, ListOptions

Clock = Callable[[], float]

MAX_LISTING_ENTRIES = 10_000
"""A longer listing is not remembered, nor the store's full records beyond this many."""
_MAX_LISTINGS = 256


class Snapshot(NamedTuple):
    """One answer about a file."""

    info: FileInfo
    key: Key
    asked_at: float
    complete: bool
    """It has all that `stat` would give."""
    stable: bool
    """Its version names its bytes, so they may be kept and shared among readers."""

    @classmethod
    def of(cls, path: str, info: FileInfo, asked_at: float, complete: bool) -> "Snapshot":
        stable = info.version is not None and not info.growing
        return cls(info, (path, info.version if stable else object()), asked_at, complete, stable)


class Question:
    """A request for metadata that is on its way."""

    __slots__ = ("asked_at", "outdated", "path")

    def __init__(self, path: str, asked_at: float) -> None:
        self.path = path
        self.asked_at = asked_at
        self.outdated = False


class Metadata:
    def __init__(self, settings: CacheSettings, clock: Clock = time.monotonic) -> None:
        self.clock = clock
        self.questions: set[Question] = set()
        self._max_age = min(
            settings.stat_max_age_seconds, settings.max_staleness_seconds or float("inf")
        )
        self._max_entries = settings.stat_max_entries or float("inf")
        self._files: OrderedDict[str, Snapshot] = OrderedDict()
        self._listings: OrderedDict[tuple[str, ListOptions], tuple[float, list[FileInfo]]]
        self._listings = OrderedDict()

    def ask(self, path: str) -> Question:
        """Note a request. Discard it from `questions` when it is answered."""
        question = Question(path, self.clock())
        self.questions.add(question)
        return question

    def is_fresh(self, asked_at: float) -> bool:
        return self.clock() - asked_at < self._max_age

    def get(self, path: str) -> Snapshot | None:
        snapshot = self._files.get(path)
        return snapshot if snapshot and self.is_fresh(snapshot.asked_at) else None

    def put(self, question: Question, snapshot: Snapshot) -> None:
        path, files = snapshot.key[0], self._files
        known = files.get(path)
        newer = known is not None and known.asked_at > snapshot.asked_at
        if newer or question.outdated or snapshot.info.growing or not self._max_age:
            return
        files[path] = snapshot
        files.move_to_end(path)
        while files and (
            len(files) > self._max_entries or not self.is_fresh(next(iter(files.values())).asked_at)
        ):
            files.popitem(last=False)

    def get_listing(self, path: str, options: ListOptions) -> list[FileInfo] | None:
        found = self._listings.get((path, options))
        return found[1] if found and self.is_fresh(found[0]) else None

    def put_listing(self, question: Question, options: ListOptions, all_: list[FileInfo]) -> None:
        listings = self._listings
        if not question.outdated:
            listings[question.path, options] = (question.asked_at, all_)
            listings.move_to_end((question.path, options))
        entries = sum(len(listed) for _, listed in listings.values())
        while listings and (
            len(listings) > _MAX_LISTINGS
            or entries > self._max_entries
            or not self.is_fresh(next(iter(listings.values()))[0])
        ):
            entries -= len(listings.popitem(last=False)[1][1])

    def forget_version(self, key: Key) -> None:
        """The store has said that a version is gone."""
        known = self._files.get(key[0])
        if known is None or known.key == key:
            self.forget(key[0])

    def forget(self, path: str | None) -> None:
        """Drop what a change to one file may have made untrue, or with `None` everything."""
        self._listings.clear()
        for question in list(self.questions):
            if path is None or path.startswith(question.path.rstrip("/")):
                question.outdated = True
        if path is None:
            self._files.clear()
        while path:  # A directory may exist only through this file.
            self._files.pop(path, None)
            self._files.pop(path + "/", None)
            path = path.rpartition("/")[0]
