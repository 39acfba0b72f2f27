"""The fsspec methods that read."""

import collections
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cistern_cache import Transfer
from cisternfs._fsspec._base import BaseFileSystem, as_asked
from cisternfs._fsspec._file import ReadableFile
from cisternfs._listing import has_magic
from filesystem_api import Code, ObjectChangedError, exception_for

Slice = tuple[int | None, int | None]

_BATCH = 64


class ReadingFileSystem(BaseFileSystem):
    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        """Return the bytes of `content[start:end]`."""
        try:
            return self._reader(path, kwargs).read_bytes(*as_slice(start, end), sequential=True)
        except ObjectChangedError as error:
            raise as_asked(error, self._locate(path, kwargs)[1]) from None

    def read_into(self, path: Any, buffer: Any, offset: int = 0, **kwargs: Any) -> int:
        """Fill any writable buffer from `offset`. The count is short only at the file's end."""
        return self._reader(path, kwargs).read_into(operator.index(offset), buffer, sequential=True)

    def prefetch(self, path: Any, ranges: Iterable[Slice] | None = None, **kwargs: Any) -> None:
        """Start fetching a file, or `(start, end)` slices of it, into the cache, and return."""
        slices = [(None, None)] if ranges is None else [as_slice(*each) for each in ranges]
        self._reader(path, kwargs).prefetch(slices)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> Any:
        """Return one file's bytes or, for a list, a glob or a folder, a dict of them by path.

        A name with wildcards in it means the file of that very name, if there is one.
        """
        wanted = [as_slice(kwargs.pop("start", None), kwargs.pop("end", None))]
        many = isinstance(path, list | tuple | set)
        given = [self._strip_protocol(each) for each in (path if many else [path])]
        paths = [name for each in given for name in self._files_named(each, recursive, kwargs)]
        if given and not paths:
            url = self._engine.files.url(given[0])
            raise exception_for(Code.NOT_FOUND, "no file matches", url)
        if not many and paths == given:
            return self.cat_file(paths[0], *wanted[0], **kwargs)
        paths = list(dict.fromkeys(paths))
        outcomes = self._gather(
            (self._reader(name, kwargs).start_slices(wanted) for name in paths), on_error
        )
        return {
            name: outcome if isinstance(outcome, Exception) else outcome[0]
            for name, outcome in zip(paths, outcomes, strict=True)
            if on_error != "omit" or not isinstance(outcome, Exception)
        }

    def cat_ranges(
        self,
        paths: Sequence[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """Return a slice of each path. All slices of one file come from one version."""
        if isinstance(paths, str):
            raise TypeError("paths must be a list, with one path for each range")
        starts, ends = (
            each if isinstance(each, Iterable) else [each] * len(paths) for each in (starts, ends)
        )
        if not len(paths) == len(starts) == len(ends):
            raise ValueError(f"{len(paths)} paths, {len(starts)} starts and {len(ends)} ends")
        places: dict[Any, list[int]] = {}
        for index, path in enumerate(paths):
            places.setdefault(path, []).append(index)
        transfers = (
            self._reader(path, kwargs).start_slices(
                [as_slice(starts[index], ends[index]) for index in indexes], max_gap=max_gap or 0
            )
            for path, indexes in places.items()
        )
        results: list[Any] = [None] * len(paths)
        for indexes, outcome in zip(
            places.values(), self._gather(transfers, on_error), strict=True
        ):
            for position, index in enumerate(indexes):
                results[index] = outcome if isinstance(outcome, Exception) else outcome[position]
        return results

    def head(self, path: Any, size: int = 1024) -> bytes:
        return self.cat_file(path, 0, size)

    def tail(self, path: Any, size: int = 1024) -> bytes:
        return self.cat_file(path, -size, None if size else 0)

    def _open(
        self, path: str, mode: str = "rb", block_size: int | None = None, **kwargs: Any
    ) -> Any:
        if mode != "rb":
            raise ValueError(f"unsupported mode {mode!r}")
        reader = self._reader(path, kwargs)
        # Only so that a missing file fails here, as Python's do. The first read picks the version.
        if self._engine.cache.stat(reader.path, reader.version, complete=False).is_directory:
            raise exception_for(Code.IS_A_DIRECTORY, "is a directory", reader.url)
        return ReadableFile(self, reader, block_size)

    def _files_named(self, path: str, recursive: bool, options: dict[str, Any]) -> list[str]:
        depth = options.get("maxdepth")
        if has_magic(self._locate(path, options)[0]) and not self.exists(path):
            found = self.glob(path, depth, detail=True)
            return [
                name
                for match, info in found.items()
                if recursive or info["type"] == "file"
                for name in (
                    [match] if info["type"] == "file" else self.find(match, maxdepth=depth)
                )
            ]
        return list(self.find(path, maxdepth=depth)) if recursive else [path]

    def _gather(
        self, transfers: Iterator[Transfer[list[bytes]]], on_error: str
    ) -> list[list[bytes] | Exception]:
        """Wait for transfers, starting each (by asking for it) only when its turn is near."""
        if on_error not in ("raise", "return", "omit"):
            raise ValueError(f"on_error is {on_error!r}, but it takes raise, return or omit")
        window = 2 * self._engine.settings.max_connections + 2 * _BATCH
        running: collections.deque[Transfer[list[bytes]]] = collections.deque()
        outcomes: list[list[bytes] | Exception] = []
        try:
            for transfer in transfers:
                running.append(transfer)
                if len(running) >= window:
                    outcomes += _next_outcomes(running, on_error)
            while running:
                outcomes += _next_outcomes(running, on_error)
        finally:
            for transfer in reversed(running):
                transfer.stop()
        return outcomes


def _next_outcomes(
    running: collections.deque[Transfer[list[bytes]]], on_error: str
) -> list[list[bytes] | Exception]:
    """Take a batch off the front. Waiting for its last one first wakes this thread less often."""
    outcomes: list[list[bytes] | Exception] = []
    for index in reversed(range(min(len(running), _BATCH))):
        try:
            outcomes.append(running[index].wait())
        except Exception as error:
            if on_error == "raise":
                raise
            outcomes.append(error)
    for _ in outcomes:
        running.popleft()
    return outcomes[::-1]


def as_slice(start: Any, end: Any) -> Slice:
    """Accept numpy's integers too, whose arithmetic could overflow."""
    return (
        None if start is None else operator.index(start),
        None if end is None else operator.index(end),
    )
