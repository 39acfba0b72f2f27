"""What names have in common, for listings and copies."""

from collections.abc import Sequence
from typing import TypeVar

_Name = TypeVar("_Name", str, list[str])


def shared_length(names: Sequence[_Name]) -> int:
    """Count the characters, or the segments, that all of `names` start with."""
    first, last = min(names), max(names)
    pairs = enumerate(zip(first, last, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(first))
