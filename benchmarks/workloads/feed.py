"""A training loop whose step holds the GIL, fed with shuffled samples through `DeviceLoader`.

The step spins in Python until its batch has taken as long as it would at 200 MB/s. "waiting %" is
the share of the time after the first batch that the loop spent outside its steps. "spin %" is the
step's progress as a share of its progress alone: the loader's threads take the rest.
"""

import time
from typing import Any

from benchmarks import Run, Target, Workload, clients
from benchmarks.workloads import _samples

_BYTES_PER_SECOND = 200e6
_SHUFFLE_BUFFER = 1000

workload = Workload(
    "a step that holds the GIL and consumes 200 MB/s of 110 kB samples",
    _samples.prepare,
    targets=[
        Target("waiting %", at_most=2),
        Target("waiting %", at_most=2, of="cisternfs 2 workers"),
    ],
    show=["MB/s", "spin %", "first batch s"],
)


def _spin(seconds: float) -> int:
    turns, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        turns += 1
    return turns


def _train(run: Run, batches: Any) -> None:
    digests, turns, stepping, first = [], 0, 0.0, None
    with run.timed(_samples.total_bytes(run)):
        start = time.perf_counter()
        for batch in batches:
            began = time.perf_counter()
            first = first or began
            digests += batch
            turns += _spin(len(batch) * _samples.SAMPLE_BYTES / _BYTES_PER_SECOND)
            ended = time.perf_counter()
            stepping += ended - began
    run.record("first batch s", first - start)
    run.record("waiting %", 100 * (1 - stepping / (ended - first)))
    run.record("spin %", 100 * (turns / stepping) / (_spin(0.3) / 0.3))
    _samples.check(run, digests)


def _batches(run: Run, dataset: Any) -> Any:
    from torch.utils.data import DataLoader

    workers = 2 if run.contender.endswith("2 workers") else 0
    return DataLoader(dataset, _samples.BATCH, num_workers=workers, collate_fn=list)


@workload.contender("cisternfs 2 workers")
@workload.contender("cisternfs", note="no workers")
def device_loader(run: Run) -> None:
    from cisternfs.data import DeviceLoader

    clients.cisternfs(run)
    dataset = _samples.shard_dataset(run, shuffle=True, shuffle_buffer=_SHUFFLE_BUFFER)
    _train(run, DeviceLoader(_batches(run, dataset), "cpu"))


@workload.contender("gcsfs 2 workers", note=_samples.PEER_NOTE)
def web_dataset(run: Run) -> None:
    clients.gcsfs(run)
    _train(run, _batches(run, _samples.web_dataset(run, _SHUFFLE_BUFFER)))
