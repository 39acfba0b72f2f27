"""One large object into memory. Allocating that memory is part of everyone's time."""

import numpy as np

from benchmarks import GIB, Run, Target, Workload, checks, clients, probe

workload = Workload(
    "1 GiB into memory",
    lambda store: store.blob(store.scaled(GIB)),
    targets=[
        Target("MB/s", at_least=1.5, against=["obstore"]),
        Target("MB/s", at_least=1, of="cisternfs cat_file", against=["obstore"]),
    ],
    touch_bytes=13 * GIB // 4,
    show=["seconds", "CPU s/GiB", "extra MiB", "requests"],
)


@workload.contender("cisternfs", note="read_into")
def read_into(run: Run) -> None:
    fs, size = clients.cisternfs(run), run.size(run.data)
    with run.timed(size, output_bytes=size):
        fs.read_into(run.key(run.data), out := np.empty(size, np.uint8))
    checks.same_bytes(run, run.data, out)


@workload.contender("gcsfs", note="cat_file(concurrency=32)")
@workload.contender("cisternfs cat_file")
def cat_file(run: Run) -> None:
    fs, size = clients.filesystem(run), run.size(run.data)
    options = {"concurrency": 32} if run.contender == "gcsfs" else {}
    with run.timed(size, output_bytes=size):
        data = fs.cat_file(run.key(run.data), **options)
    checks.same_bytes(run, run.data, data)


@workload.contender("obstore", note=clients.OBSTORE_NOTE)
def obstore(run: Run) -> None:
    store, size = clients.obstore(run), run.size(run.data)
    with run.timed(size, output_bytes=size):
        clients.obstore_read_into(store, run.data, out := np.empty(size, np.uint8))
    checks.same_bytes(run, run.data, out)


@workload.contender("probe", limit=True, note=probe.NOTE)
def bare(run: Run) -> None:
    size = run.size(run.data)
    with run.timed(size, output_bytes=size):
        out = probe.read_object(run, run.data)
    checks.same_bytes(run, run.data, out)
