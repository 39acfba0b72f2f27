"""A large read on a bad network. The 20th request and every 100th after it stall for 10 s."""

import dataclasses

import numpy as np

from benchmarks import CLOUD, GIB, Run, Target, Workload, checks, clients

_STALLING = dataclasses.replace(CLOUD, name="cloud with stalls", stall_every=100)

workload = Workload(
    "1 GiB into memory, with 1% of requests stalled for 10 s",
    lambda store: store.blob(store.scaled(GIB)),
    targets=[
        Target("seconds", at_most=2, against=["cisternfs no stalls"]),
        Target("stalled", at_least=1),  # Or the first target says nothing.
    ],
    touch_bytes=3 * GIB // 2,
    show=["MB/s", "requests", "pulled/size"],
)


@workload.contender("cisternfs no stalls")
@workload.contender("cisternfs", profile=_STALLING)
def read_into(run: Run) -> None:
    fs, size = clients.cisternfs(run), run.size(run.data)
    with run.timed(size, output_bytes=size):
        fs.read_into(run.key(run.data), out := np.empty(size, np.uint8))
    checks.same_bytes(run, run.data, out)
