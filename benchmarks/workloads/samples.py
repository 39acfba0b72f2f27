"""Streaming tar shards through a `DataLoader`, from making the dataset to the last batch."""

from collections.abc import Callable
from typing import Any

from benchmarks import Run, Target, Workload, clients
from benchmarks.workloads import _samples

workload = Workload(
    "10,240 samples of 110 kB in 16 tar shards",
    _samples.prepare,
    targets=[
        Target("MB/s", at_least=3, against=["gcsfs"]),
        Target("MB/s", at_least=3, of="cisternfs 2 workers", against=["gcsfs 2 workers"]),
    ],
    show=["seconds", "CPU s/GiB", "requests"],
)


def _stream(run: Run, make_dataset: Callable[[], Any]) -> None:
    from torch.utils.data import DataLoader

    workers = 2 if run.contender.endswith("2 workers") else 0
    with run.timed(_samples.total_bytes(run)):
        loader = DataLoader(make_dataset(), _samples.BATCH, num_workers=workers, collate_fn=list)
        digests = [digest for batch in loader for digest in batch]
    _samples.check(run, digests)


@workload.contender("cisternfs 2 workers")
@workload.contender("cisternfs", note="no workers")
def shard_dataset(run: Run) -> None:
    from cisternfs.data import ShardDataset  # noqa: F401

    clients.cisternfs(run)
    _stream(run, lambda: _samples.shard_dataset(run))


@workload.contender("gcsfs 2 workers", note=_samples.PEER_NOTE)
@workload.contender("gcsfs", note=_samples.PEER_NOTE)
def web_dataset(run: Run) -> None:
    import webdataset  # noqa: F401

    clients.gcsfs(run)
    _stream(run, lambda: _samples.web_dataset(run))
