"""A 10 GiB object. It needs 12 GiB of free memory."""

import numpy as np

from benchmarks import GIB, MIB, Run, Store, Workload, checks, clients
from benchmarks.workloads._scale import FACTOR, TENFOLD, USUAL, linear, within_budget
from benchmarks.workloads._streams import Stream


def prepare(store: Store) -> dict[str, list[str]]:
    """An object for each of the two reads, so that the second finds nothing cached."""
    blob = store.blob(store.scaled(GIB))
    return {
        size: [store.repeated(blob, times, suffix) for suffix in (".whole", ".stream")]
        for size, times in FACTOR.items()
    }


workload = Workload(
    "read_into, then read(1 MiB) to the end, of 1 GiB and of 10 GiB",
    prepare,
    group="scale",
    targets=[
        linear("whole seconds"),
        within_budget("whole peak MiB"),
        linear("stream seconds"),
        within_budget("stream peak MiB"),
    ],
    show=["whole MB/s", "stream MB/s"],
    timeout_seconds=300,
)


@workload.contender(TENFOLD)
@workload.contender(USUAL)
def read(run: Run) -> None:
    fs, (name, streamed) = clients.cisternfs(run), run.data[run.contender]
    # Touched here, since freed memory would not stay warm for as long as this read takes.
    out = np.ones(run.size(name), np.uint8)
    with run.timed(len(out), phase="whole"):
        fs.read_into(run.key(name), out)
    checks.same_bytes(run, name, out)
    del out
    with run.timed(run.size(streamed), phase="stream"), fs.open(run.key(streamed)) as file:
        stream = Stream(file, MIB, whole_every=1009)
    stream.check(run, streamed)
