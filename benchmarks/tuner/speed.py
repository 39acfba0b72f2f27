"""How long tuning a large trace takes, how much memory it needs, and what sampling gets wrong."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
from numpy.typing import NDArray

from benchmarks import GIB, KIB, MIB
from cistern_cache import CacheSettings, simulator
from cistern_cache.trace import _format as fmt

_OBJECTS, _OBJECT_BYTES, _READ_BYTES = 64, 64 * MIB, 4 * KIB
_SETTINGS = CacheSettings()
_READ_NS = 50_000
PATTERNS = ("uniform", "skewed", "sequential")


def check(reads: int, pattern: str, exact: bool) -> bool:
    """Print the figures, and return whether they are within the bounds."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"generated{fmt.SUFFIX}")
        offsets = _offsets(reads, pattern)
        _write_trace(path, offsets)
        plain = statistics.median(_plain_pass(offsets[:1_000_000]) for _ in range(3))
        plain *= max(reads / 1_000_000, 1)
        del offsets
        seconds, peak_bytes, advice = _tune(path)
        print(
            f"{reads:,} {pattern} reads, {path.stat().st_size / reads:.1f} bytes each: tuned in"
            f" {seconds:.1f} s, {seconds / plain:.1f}x LRUCache's {plain:.2f} s;"
            f" peak {peak_bytes / MIB:.0f} MiB"
        )
        if exact:
            trace = simulator.Trace([path])
            whole = simulator.replay(simulator.whole_script(trace), simulator.fit_network(trace))
            sampled, error = advice["current"], advice["current"]["error"]
            print(
                f"  fetched: {sampled['fetched_bytes'] / whole.fetched_bytes - 1:+.2%} from the"
                f" whole replay, stated ± {error['fetched_bytes'] / whole.fetched_bytes:.2%};"
                f" hit rate {sampled['hit_rate']:.2%} ± {error['hit_rate']:.2%},"
                f" whole {whole.hit_rate:.2%}"
            )
    return seconds <= 30 * plain and peak_bytes < GIB


def _offsets(reads: int, pattern: str) -> NDArray[np.int64]:
    """In all the objects laid end to end."""
    rows, generator = _OBJECTS * _OBJECT_BYTES // _READ_BYTES, np.random.default_rng(0)
    if pattern == "sequential":
        return np.arange(reads) % (rows // 4) * _READ_BYTES
    if pattern == "uniform":
        return generator.integers(0, rows, reads) * _READ_BYTES
    ranks = (rows ** generator.random(reads)).astype(np.int64) - 1  # Zipf's law.
    return generator.permutation(rows)[ranks] * _READ_BYTES


def _write_trace(path: Path, offsets: NDArray[np.int64]) -> None:
    """What a process would have recorded, which is quicker than making so many reads."""
    process = {"host": "generated", "epoch_ns": 0, "began_ns": 0, "memory_bytes": 16 * GIB}
    names = [f"gs://generated/{number}" for number in range(_OBJECTS)]
    ids = np.random.default_rng(1).integers(0, 1 << 56, _OBJECTS).tolist()
    with path.open("wb") as file:
        file.write(fmt.HEADER + fmt.pack_frame({"process": process}))
        for first in range(0, len(offsets), fmt.MOST_ROWS):
            objects, starts = np.divmod(offsets[first : first + fmt.MOST_ROWS], _OBJECT_BYTES)
            count = len(starts)
            about = {"cache": 1, "settings": vars(_SETTINGS), "context": {}, "counters": {}}
            about |= {"rows": count, "objects": _OBJECTS, "requests": 0}
            kinds = np.full(count, fmt.READ | fmt.SEQUENTIAL)
            times = np.arange(first, first + count) * _READ_NS
            rows = [each.tolist() for each in (kinds, times, objects, starts, starts + _READ_BYTES)]
            file.write(fmt.pack_frame(about, [*rows, ids, [_OBJECT_BYTES] * _OBJECTS], names))


def _plain_pass(offsets: NDArray[np.int64]) -> float:
    blocks = (offsets // _SETTINGS.block_bytes).tolist()
    cache: Any = cachetools.LRUCache(_SETTINGS.max_bytes // _SETTINGS.block_bytes)
    began = time.perf_counter()
    for block in blocks:
        if cache.get(block) is None:
            cache[block] = True
    return time.perf_counter() - began


def _tune(path: Path) -> tuple[float, int, Any]:
    """Time the whole command. It reports its own peak, since `rusage` would count this process."""
    report = (
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
    )
    program = f"import sys, cisternfs.cli\ntry: cisternfs.cli.main()\nfinally: {report}"
    command = [sys.executable, "-c", program, "tune", os.fspath(path), "--json", "--memory=2G"]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - began, int(done.stderr.split()[-1]) * KIB, json.loads(done.stdout)
