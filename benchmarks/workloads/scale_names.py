"""A million names."""

from benchmarks import GIB, Run, Store, Workload, checks, clients
from benchmarks.harness.store import listed_names
from benchmarks.workloads._scale import FACTOR, TENFOLD, USUAL, linear


def prepare(store: Store) -> dict[str, tuple[str, int]]:
    counts = {size: store.scaled(100_000) * factor for size, factor in FACTOR.items()}
    return {size: (store.names(count), count) for size, count in counts.items()}


workload = Workload(
    "find over 100,000 and over a million objects",
    prepare,
    group="scale",
    targets=[linear("seconds"), linear("peak MiB")],
    touch_bytes=2 * GIB,
    show=["requests"],
)


@workload.contender(TENFOLD)
@workload.contender(USUAL)
def find(run: Run) -> None:
    fs, (folder, count) = clients.cisternfs(run), run.data[run.contender]
    with run.timed():
        found = fs.find(run.key(folder))
    expected = [run.key(name) for name in listed_names(count)]
    checks.require(found == expected, "The names differ from the bucket's")
