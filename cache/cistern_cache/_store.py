"""The index of bytes that are in RAM or on their way there. No I/O and no locking.

An extent is a run of one version's bytes that is fetched, kept and evicted as a whole. One
version's extents never overlap, and they enter the index *before* they are fetched, which is how
a second reader finds the first one's request instead of making its own.

    planned --lands--> landed --kept--> retained --evicted--> dropped
       |                  |
       +---- fails -------+-- not to be kept --> dropped
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from typing import Any

from cistern_cache._policy import Lru, Scan, policy_named
from cistern_cache._settings import CacheSettings, Counters

Key = tuple[str, Hashable]
"""A path, and a tag for its content: equal keys mean equal bytes."""
Span = tuple[int, int]
"""A start offset, and the offset after the last byte."""

# Indexing an extent takes about this much memory, which counts when the extent is small.
_INDEX_BYTES = 1024
_SMALL_BYTES = 32 * _INDEX_BYTES


class Extent:
    __slots__ = (
        "ahead",
        "charge",
        "content",
        "direct",
        "dropped",
        "end",
        "expected",
        "keep",
        "key",
        "landed",
        "start",
        "unused",
    )

    def __init__(self, key: Key, start: int, end: int, keep: bool) -> None:
        self.key = key
        self.start = start
        self.end = end
        self.keep = keep
        self.landed = False
        self.dropped = False
        self.charge = 0
        """Its share of the capacity while it is retained, else 0."""
        self.ahead = False
        """Held for a sequential reader, outside the capacity."""
        self.unused = False
        """Fetched ahead, and not read yet."""
        self.expected = False
        """Prefetched on request, and not read yet."""
        self.direct = -1
        """The index of the span whose buffer it should be fetched straight into, if any."""
        self.content: Any = None
        """For the caller: the request until it has landed, then the bytes."""


class Store:
    """Whenever no method is running, `used_bytes` is the sum of the charges, and fits."""

    def __init__(self, settings: CacheSettings, counters: Counters) -> None:
        self.used_bytes = 0
        self.max_bytes = settings.max_bytes
        self._small_bytes = min(_SMALL_BYTES, settings.block_bytes)
        self._counters = counters
        self._policy: Lru[Extent] | Scan[Extent] = policy_named(settings.policy)
        # Each version's extents in order, beside their starts for bisecting.
        self._versions: dict[Key, tuple[list[int], list[Extent]]] = {}
        self._keys: dict[str, set[Key]] = {}

    def has_path(self, path: str) -> bool:
        return path in self._keys

    def extents(self, path: str | None = None) -> list[Extent]:
        """Return the extents of all versions of one path, or of every path."""
        keys = self._versions if path is None else self._keys.get(path, ())
        return [extent for key in keys for extent in self._versions[key][1]]

    def containing(self, key: Key, start: int, end: int) -> Extent | None:
        """Return the landed extent that has all of a span, if there is one."""
        version = self._versions.get(key)
        if version is not None:
            index = bisect_right(version[0], start)
            extent = version[1][index - 1]
            if index and end <= extent.end and extent.landed:
                return extent
        return None

    def overlapping(self, key: Key, start: int, end: int) -> list[Extent]:
        version = self._versions.get(key)
        if version is None:
            return []
        starts, extents = version
        first = bisect_right(starts, start)
        if first and extents[first - 1].end > start:
            first -= 1
        return extents[first : bisect_left(starts, end, first)]

    def gaps(self, key: Key, start: int, end: int) -> Iterator[Span]:
        """Yield the parts of a span that no extent has. They may be filled meanwhile."""
        for extent in self.overlapping(key, start, end):
            if start < extent.start:
                yield start, extent.start
            start = extent.end
        if start < end:
            yield start, end

    def add(self, key: Key, start: int, end: int, keep: bool) -> Extent:
        """Plan an extent. The span must lie in a gap."""
        version = self._versions.get(key)
        if version is None:
            version = self._versions[key] = ([], [])
            self._keys.setdefault(key[0], set()).add(key)
        extent = Extent(key, start, end, keep)
        index = bisect_left(version[0], start)
        version[0].insert(index, start)
        version[1].insert(index, extent)
        return extent

    def use(self, extent: Extent) -> None:
        extent.unused = extent.expected = False
        if extent.charge:
            self._policy.touch(extent)

    def settle(self, extent: Extent) -> None:
        """Retain or drop an extent, if it has landed and nothing holds it any longer."""
        if extent.ahead or extent.dropped or extent.charge or not extent.landed:
            return
        if not extent.keep:
            self.drop(extent)
            return
        length = extent.end - extent.start
        extent.charge = max(length, min(length + _INDEX_BYTES, self._small_bytes))
        self.used_bytes += extent.charge
        self._policy.admit(extent, self.max_bytes, extent.expected)
        self.trim()

    def trim(self) -> None:
        while self.used_bytes > self.max_bytes:
            victim = self._policy.victim(self.max_bytes)
            self._counters.evicted_bytes += victim.end - victim.start
            self.drop(victim)

    def drop(self, extent: Extent) -> None:
        """Take an extent out of the index. Readers that already have its bytes keep them."""
        if extent.dropped:
            return
        extent.dropped = True
        extent.content = None
        if extent.unused and extent.landed:
            self._counters.wasted_read_ahead_bytes += extent.end - extent.start
        if extent.charge:
            self._policy.remove(extent)
            self.used_bytes -= extent.charge
            extent.charge = 0
        key = extent.key
        starts, extents = self._versions[key]
        index = bisect_left(starts, extent.start)
        del starts[index], extents[index]
        if not starts:
            del self._versions[key]
            self._keys[key[0]].remove(key)
            if not self._keys[key[0]]:
                del self._keys[key[0]]
