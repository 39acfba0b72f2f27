"""Shuffled token windows from raw arrays: one small request for each sample."""

import random
from typing import Any

from benchmarks import KIB, MIB, Run, Target, Workload, checks, clients

_WINDOW_BYTES = 16 * KIB
_BATCH, _BATCHES = 64, 100
_FILES, _FILE_BYTES = 4, 256 * MIB

workload = Workload(
    "100 batches of 64 shuffled 16 KiB windows, out of 1 GiB",
    lambda store: store.blobs(_FILES, store.scaled(_FILE_BYTES)),
    targets=[
        Target("MB/s", at_least=2, against=["gcsfs"]),
        # gcsfs pulls exactly the bytes that are used.
        Target("MB pulled", at_most=6, against=["gcsfs"]),
        Target("MB pulled", at_most=6, against=["gcsfs"], of="cisternfs large cache"),
    ],
    touch_bytes=768 * MIB,
    show=["seconds", "requests", "CPU s/GiB"],
)


def _place(run: Run, index: int) -> tuple[str, int]:
    file, window = divmod(index, run.size(run.data[0]) // _WINDOW_BYTES)
    return run.data[file], window * _WINDOW_BYTES


def _check(run: Run, indices: list[int], windows: list[Any]) -> None:
    for index, window in zip(indices, windows, strict=True):
        name, offset = _place(run, index)
        checks.same_bytes(run, name, window, offset, offset + _WINDOW_BYTES)


@workload.contender("cisternfs large cache", note="the files fit, so whole blocks are kept")
@workload.contender("cisternfs", note="ArrayDataset and its sampler in a DataLoader")
def array_dataset(run: Run) -> None:
    from torch.utils.data import DataLoader

    from cisternfs.data import ArrayDataset

    settings = {"read_cache_max_size_mb": 2048} if "large" in run.contender else {}
    clients.cisternfs(run, **settings)
    count, windows = run.scaled(_BATCHES) * _BATCH, []
    with run.timed(count * _WINDOW_BYTES):
        dataset = ArrayDataset(
            [run.url(name) for name in run.data],
            dtype="uint16",
            window=_WINDOW_BYTES // 2,
            storage_options=run.storage_options(**settings),
        )
        for batch in DataLoader(dataset, _BATCH, sampler=dataset.sampler()):
            windows.extend(batch.numpy())
            if len(windows) == count:
                break
    _check(run, list(dataset.sampler())[:count], windows)


@workload.contender("gcsfs", note="cat_ranges for each batch")
def cat_ranges(run: Run) -> None:
    fs, count, windows = clients.gcsfs(run), run.scaled(_BATCHES) * _BATCH, []
    indices = random.Random(0).sample(range(sum(map(run.size, run.data)) // _WINDOW_BYTES), count)
    with run.timed(count * _WINDOW_BYTES):
        for first in range(0, count, _BATCH):
            names, starts = zip(*(_place(run, n) for n in indices[first:][:_BATCH]), strict=True)
            ends = [start + _WINDOW_BYTES for start in starts]
            windows += fs.cat_ranges(list(map(run.key, names)), list(starts), ends)
    _check(run, indices, windows)
