"""Telling when the garbage collector is at work, for finalisers that must not wait inside it."""

import gc
import threading
import time
from collections.abc import Callable

_collector: list[int | None] = [None]


def _note_collection(
    phase: str,
    info: object,
    collector: list[int | None] = _collector,
    ident: Callable[[], int] = threading.get_ident,
) -> None:
    collector[0] = ident() if phase == "start" else None


gc.callbacks.append(_note_collection)


def is_collecting() -> bool:
    """Whether the caller was reached from a collection, which may have interrupted any code."""
    return _collector[0] == threading.get_ident()


def wait_for_collection() -> None:
    """Return once no other thread is collecting."""
    while _collector[0] not in (None, threading.get_ident()):
        time.sleep(0.001)
