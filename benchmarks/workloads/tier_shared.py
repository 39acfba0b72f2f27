"""The ranks of one machine loading the same model at once, through one empty disk tier."""

from benchmarks import GIB, Run, Store, Target, Workload, checks, clients

workload = Workload(
    "8 processes load gpt2 through one disk tier",
    Store.model,
    targets=[Target("pulled/size", at_most=1.05)],
    touch_bytes=5 * GIB,
    show=["seconds", "MB/s", "extra MiB", "requests"],
)


@workload.contender("cisternfs", processes=8, note="to numpy arrays")
def load_tensors(run: Run) -> None:
    load = clients.tensor_loader(run, "numpy", read_cache_dir=str(run.scratch))
    size = run.size(run.data)
    with run.timed(size, output_bytes=size):
        tensors = load(run.data)
    checks.same_tensors(run, run.data, tensors)
