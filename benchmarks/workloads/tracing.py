"""What `GCS_READ_CACHE_TRACE` costs, from reads that wait for the network to tiny cached ones."""

import random

from benchmarks import KIB, MIB, Run, Store, Target, Workload, checks, clients
from cistern_cache.trace._ticker import tick


def prepare(store: Store) -> tuple[str, list[str]]:
    return store.blob(store.scaled(256 * MIB)), store.blobs(store.scaled(2000), 110_000)


workload = Workload(
    "256 MiB in reads of 256 KiB; 2,000 objects of 110 kB; 200,000 cached reads of 4 KiB",
    prepare,
    targets=[
        Target(f"{phase} seconds", at_most=1.03, of="cisternfs traced", against=["cisternfs"])
        for phase in ("stream", "objects")
    ],
    show=["cached seconds", "stream CPU s/GiB", "objects CPU s/GiB"],
    group="tuner",
)


@workload.contender("cisternfs traced", note="until the trace is written")
@workload.contender("cisternfs")
def read(run: Run) -> None:
    large, small = run.data
    traced = run.contender.endswith("traced")
    fs = clients.cisternfs(run, read_cache_trace=run.scratch if traced else None)
    size = run.size(large)
    offsets = [random.randrange(size - 4 * KIB) for _ in range(run.scaled(200_000))]
    with fs.open(run.key(large)) as file:
        with run.timed(size, phase="stream"):
            while file.read(256 * KIB):
                pass
            tick()
        file.seek(0)
        checks.same_bytes(run, large, file.read(MIB), 0, MIB)
        with run.timed(phase="cached"):
            for offset in offsets:
                file.seek(offset)
                data = file.read(4 * KIB)
            tick()
    checks.same_bytes(run, large, data, offsets[-1], offsets[-1] + 4 * KIB)
    with run.timed(sum(map(run.size, small)), phase="objects"):
        found = fs.cat([run.key(name) for name in small])
        tick()
    checks.same_bytes(run, small[-1], found[run.key(small[-1])])
    checks.require(traced == any(run.scratch.glob("*.ctrace")), "The wrong contender has a trace")
