"""Time holding the GIL. One process cannot read faster than this allows, on any number of cores."""

import contextlib
from collections.abc import Iterator

import numpy as np

from benchmarks import GIB, KIB, TLS, Run, Store, Target, Workload, checks, clients, gil
from benchmarks.workloads._streams import Stream


def prepare(store: Store) -> tuple[str, str]:
    return store.blob(store.scaled(GIB)), str(gil.build(store.folder))


def preload(data: tuple[str, str]) -> dict[str, str]:
    return {"LD_PRELOAD": data[1]}


workload = Workload(
    "time holding the GIL while reading 1 GiB",
    prepare,
    profile=TLS,
    targets=[Target("GIL ms/GiB", at_most=50)],
    touch_bytes=3 * GIB // 2,
    show=["ceiling GB/s", "GIL wall ms/GiB", "holdings/GiB", "MB/s", "CPU s/GiB"],
)


@contextlib.contextmanager
def _metered(run: Run, size: int) -> Iterator[None]:
    meter = gil.Meter()
    with run.timed(size):
        before = meter.total()
        yield
        after = meter.total()
    cpu, wall, holdings = ((b - a) / (size / GIB) for a, b in zip(before, after, strict=True))
    run.record("GIL ms/GiB", cpu * 1000)
    run.record("ceiling GB/s", GIB / 1e9 / cpu)
    run.record("GIL wall ms/GiB", wall * 1000)
    run.record("holdings/GiB", holdings)


@workload.contender("cisternfs", env=preload, note="read_into")
def read_into(run: Run) -> None:
    fs, name = clients.cisternfs(run), run.data[0]
    with _metered(run, run.size(name)):
        fs.read_into(run.key(name), out := np.empty(run.size(name), np.uint8))
    checks.same_bytes(run, name, out)


@workload.contender("cisternfs stream", env=preload, note="read(256 KiB)")
def stream(run: Run) -> None:
    fs, name = clients.cisternfs(run), run.data[0]
    with _metered(run, run.size(name)), fs.open(run.key(name)) as file:
        read = Stream(file, 256 * KIB)
    read.check(run, name)


@workload.contender("obstore", env=preload, note=clients.OBSTORE_NOTE)
def obstore(run: Run) -> None:
    store, name = clients.obstore(run), run.data[0]
    with _metered(run, run.size(name)):
        clients.obstore_read_into(store, name, out := np.empty(run.size(name), np.uint8))
    checks.same_bytes(run, name, out)
