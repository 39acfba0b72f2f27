"""One background thread that writes traces and live figures, and a last turn at exit.

`_turn` is held while actions run, so that the thread and the exit never write at once.
"""

import _thread
import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable

Action = Callable[[bool], object]
"""Told whether the process is about to end."""

_INTERVAL_SECONDS = 0.25
_log = logging.getLogger("cisternfs.trace")
_actions: list[Action] = []
_turn = threading.Lock()


def repeat(action: Action) -> None:
    """Run `action` a few times a second and at exit, here and in forked children."""
    _actions.append(action)
    if _actions[0] is action:
        atexit.register(tick, True)
        # multiprocessing's children, loader workers among them, skip atexit but not this.
        with contextlib.suppress(RuntimeError):  # Too late: the process is ending already.
            threading._register_atexit(tick, True)  # type: ignore[attr-defined]
        _start()


def tick(last: bool = False) -> None:
    with _turn:
        for action in list(_actions):
            try:
                action(last)
            except Exception:
                _log.exception("Could not write a trace or live figures")


def _start() -> None:
    with contextlib.suppress(RuntimeError):  # With no thread to be had, exit still writes.
        _thread.start_new_thread(_run, ())


def _run() -> None:
    while True:
        time.sleep(_INTERVAL_SECONDS)
        tick()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    if _actions:
        _start()


os.register_at_fork(after_in_child=_after_fork)
