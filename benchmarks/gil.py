"""Measuring how long a process holds the GIL. gil.c does the timing, and says how."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple


class Held(NamedTuple):
    cpu_seconds: float
    """CPU time of threads while they held the GIL."""
    wall_seconds: float
    """Also counts a holder that is blocked, or waiting for a core."""
    holdings: float


def build(folder: Path) -> Path:
    """Compile the library that the measured process must have in LD_PRELOAD."""
    library = folder / "gil.so"
    source = Path(__file__).with_name("gil.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


class Meter:
    def __init__(self) -> None:
        # ctypes drops the GIL around a call through CDLL, and keeps it for one through PyDLL.
        self._library = ctypes.CDLL(os.environ["LD_PRELOAD"])
        learn_take = ctypes.PyDLL(os.environ["LD_PRELOAD"]).learn_take
        self._library.learn_drop()
        if not learn_take():
            raise RuntimeError("This Python's GIL cannot be observed")

    def total(self) -> Held:
        """Over all threads, since the meter was made."""
        totals = (ctypes.c_double * 3)()
        self._library.read_totals(totals)
        return Held(*totals)
