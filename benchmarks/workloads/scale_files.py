"""1,000 files open at once, each read as a stream, so that all of them compete for read-ahead."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from benchmarks import KIB, MIB, Run, Store, Workload, checks, clients
from benchmarks.workloads._scale import FACTOR, TENFOLD, USUAL, linear, within_budget

_FILE_BYTES = MIB
_CHUNK_BYTES = 256 * KIB
_KEPT_BYTES = 256


def prepare(store: Store) -> list[str]:
    return store.blobs(store.scaled(100) * 10, _FILE_BYTES)


workload = Workload(
    "100 and 1,000 open files of 1 MiB, read in turns of 256 KiB by 32 threads",
    prepare,
    group="scale",
    targets=[linear("seconds"), within_budget("peak MiB")],
    show=["MB/s", "threads", "descriptors", "requests"],
)


def _next_chunk(file: IO[bytes]) -> bytes:
    return file.read(_CHUNK_BYTES)[_CHUNK_BYTES - _KEPT_BYTES :]


@workload.contender(TENFOLD)
@workload.contender(USUAL)
def read_in_turns(run: Run) -> None:
    import psutil

    fs, process = clients.cisternfs(run), psutil.Process()
    names = run.data[: run.scaled(100) * FACTOR[run.contender]]
    stops = range(_CHUNK_BYTES, _FILE_BYTES + 1, _CHUNK_BYTES)
    with contextlib.ExitStack() as stack:
        with run.timed(len(names) * _FILE_BYTES), ThreadPoolExecutor(32) as pool:
            files = [stack.enter_context(file) for file in pool.map(fs.open, map(run.key, names))]
            turns = [list(pool.map(_next_chunk, files)) for _ in stops]
        run.record("threads", process.num_threads())
        run.record("descriptors", process.num_fds())
    for stop, tails in zip(stops, turns, strict=True):
        for name, tail in zip(names, tails, strict=True):
            checks.same_bytes(run, name, tail, stop - _KEPT_BYTES, stop)
