"""50,000 tensors, small enough for the cost of each one to show."""

from benchmarks import KIB, Run, Store, Workload, checks, clients
from benchmarks.workloads._scale import FACTOR, TENFOLD, USUAL, linear, within_budget


def prepare(store: Store) -> dict[str, str]:
    usual = store.scaled(5_000)
    return {size: store.generated_model(usual * times, 8 * KIB) for size, times in FACTOR.items()}


workload = Workload(
    "5,000 and 50,000 tensors of 8 KiB to torch",
    prepare,
    group="scale",
    targets=[linear("seconds"), within_budget("extra MiB")],
    show=["MB/s", "requests"],
)


@workload.contender(TENFOLD)
@workload.contender(USUAL)
def load_tensors(run: Run) -> None:
    load, name = clients.tensor_loader(run), run.data[run.contender]
    with run.timed(run.size(name), output_bytes=run.size(name)):
        tensors = load(name)
    checks.same_tensors(run, name, tensors)
