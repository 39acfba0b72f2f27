"""Parts of names, as several layers need them."""

from collections.abc import Sequence
from typing import TypeVar

_Name = TypeVar("_Name", str, list[str])


def common_start(names: Sequence[_Name]) -> _Name:
    """Return the characters, or the segments, that all of `names` start with."""
    first, last = min(names), max(names)
    pairs = enumerate(zip(first, last, strict=False))
    return next((first[:index] for index, (a, b) in pairs if a != b), first)


def without_query(url: str) -> str:
    """Only over HTTP does `?` end a name. What follows, such as a signature, is no part of it."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url
