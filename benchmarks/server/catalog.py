"""The objects of the one bucket, and their metadata in the JSON API's form."""

import base64
import bisect
import functools
import itertools
import json
import re
import threading
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring
from typing import NamedTuple

BUCKET = "bench"
GENERATION = 1_700_000_000_000_000
_PAGE_ITEMS = 1000
_NAME, _LINK = "\0", "\1"
_TIME = '"2026-01-01T00:00:00.000Z"'

# Every field that the service sends by default, since parsing them is part of a listing's cost.
# There is no MD5, as on a composite object.
_FIELDS = {
    "kind": '"storage#object"',
    "id": f'"{BUCKET}/%(name)s/%(generation)d"',
    "selfLink": f'"https://www.googleapis.com/storage/v1/b/{BUCKET}/o/%(link)s"',
    "mediaLink": f'"%(url)s/download/storage/v1/b/{BUCKET}/o/%(link)s'
    '?generation=%(generation)d&alt=media"',
    "name": '"%(name)s"',
    "bucket": f'"{BUCKET}"',
    "generation": '"%(generation)d"',
    "metageneration": '"1"',
    "contentType": '"application/octet-stream"',
    "storageClass": '"STANDARD"',
    "size": '"%(size)d"',
    "crc32c": '"%(crc32c)s"',
    "etag": '"CICAoP3dyIIDEAE="',
    "timeCreated": _TIME,
    "updated": _TIME,
    "timeStorageClassUpdated": _TIME,
    "timeFinalized": _TIME,
}


class Entry(NamedTuple):
    size: int
    crc32c: int
    path: str | None = None
    """The file that holds the bytes."""
    period: int = 0
    """If not 0, the object is the file's first `period` bytes, over and over."""
    generation: int = GENERATION
    pieces: tuple[bytes, ...] | None = None
    """An upload's bytes, if they were kept."""


def encode_crc32c(value: int) -> str:
    return base64.b64encode(value.to_bytes(4, "big")).decode()


class Catalog:
    def __init__(self, url: str, entries: Mapping[str, Entry], empty: Iterable[str]) -> None:
        self.url = url
        # _lock guards changes to _entries and _names, which holds the same names, sorted.
        self._lock = threading.Lock()
        self._entries = dict.fromkeys(empty, Entry(0, 0, pieces=())) | dict(entries)
        self._names = sorted(self._entries)
        self._generations = itertools.count(GENERATION + 1)
        self._uploaded: set[str] = set()

    def get(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def put(self, name: str, entry: Entry) -> Entry:
        with self._lock:
            if name not in self._entries:
                bisect.insort(self._names, name)
            entry = self._entries[name] = entry._replace(generation=next(self._generations))
            self._uploaded.add(name)
            return entry

    def delete(self, name: str) -> bool:
        with self._lock:
            if self._entries.pop(name, None) is None:
                return False
            del self._names[bisect.bisect_left(self._names, name)]
            self._uploaded.discard(name)
            return True

    def delete_uploads(self) -> None:
        for name in list(self._uploaded):
            self.delete(name)

    def resource(self, name: str, entry: Entry, fields: str = "") -> str:
        text = _template(self.url, fields, entry.generation, entry.size, entry.crc32c)
        escaped = encode_basestring(name)[1:-1]
        link = escaped.replace("%", "%25").replace("/", "%2F")
        return text.replace(_LINK, link).replace(_NAME, escaped)

    def page(self, query: Mapping[str, str]) -> str:
        """One page of a listing. Its cost follows the page's length, not the bucket's."""
        with self._lock:
            items, prefixes, following = self._scan_locked(query)
            entries = [self._entries[name] for name in items]
        asked = re.search(r"items\((.*)\)", query.get("fields", ""))
        fields = asked[1] if asked else ""
        members = ['"kind":"storage#objects"']
        if following is not None:
            members.append(f'"nextPageToken":"{following.encode().hex()}"')
        if prefixes:
            members.append(f'"prefixes":{json.dumps(prefixes)}')
        if items:
            resources = map(self.resource, items, entries, itertools.repeat(fields))
            members.append(f'"items":[{",".join(resources)}]')
        return f"{{{','.join(members)}}}"

    def _scan_locked(self, query: Mapping[str, str]) -> tuple[list[str], list[str], str | None]:
        """Return a page's names, its prefixes and the name that starts the next page."""
        names = self._names
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        resume = bytes.fromhex(query.get("pageToken", "")).decode()
        index = bisect.bisect_left(names, max(prefix, query.get("startOffset", ""), resume))
        stop = self._index_after(prefix)
        if query.get("endOffset"):
            stop = min(stop, bisect.bisect_left(names, query["endOffset"]))
        room = min(int(query.get("maxResults", _PAGE_ITEMS)), _PAGE_ITEMS)
        items: list[str] = []
        prefixes: list[str] = []
        while index < stop and len(items) + len(prefixes) < room:
            name = names[index]
            if delimiter and (cut := name.find(delimiter, len(prefix))) >= 0:
                prefixes.append(name[: cut + len(delimiter)])
                index = self._index_after(prefixes[-1])
            else:
                items.append(name)
                index += 1
        return items, prefixes, names[index] if index < stop else None

    def _index_after(self, prefix: str) -> int:
        return bisect.bisect_right(self._names, prefix, key=lambda name: name[: len(prefix)])


@functools.lru_cache(maxsize=1024)
def _template(url: str, fields: str, generation: int, size: int, crc32c: int) -> str:
    """A resource that lacks only its name. The objects of a large listing all share one."""
    asked = fields.split(",") if fields else _FIELDS
    members = ",".join(f'"{key}":{text}' for key, text in _FIELDS.items() if key in asked)
    values = {"url": url, "generation": generation, "size": size, "crc32c": encode_crc32c(crc32c)}
    return "{" + members % (values | {"name": _NAME, "link": _LINK}) + "}"
