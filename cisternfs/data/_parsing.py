"""What a format's parser yields. Parsers do no I/O of their own, and raise only what reads do."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    start: int
    end: int
    """Where parsing can start again, for the records after this one."""
    last: bool
    value: Any


class Damage(NamedTuple):
    """Stands in for one record or, if the parser yields nothing more, for all the rest."""

    offset: int
    problem: str


def too_large(size: int, limit: int) -> str:
    return f"it has {size:,} bytes or more, but max_record_bytes is {limit:,}"
