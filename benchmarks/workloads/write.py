"""A large object written through a file, as a checkpoint is."""

from typing import Any

import numpy as np

from benchmarks import GIB, MIB, Run, Target, Workload, checks, clients, probe
from benchmarks.server.catalog import BUCKET

_NAME = "written/object.bin"

workload = Workload(
    'write(1 MiB) of 1 GiB through open("wb")',
    lambda store: store.blob(store.scaled(GIB)),
    targets=[Target("MB/s", at_least=3, against=["gcsfs"]), Target("peak MiB", at_most=256)],
    touch_bytes=512 * MIB,
    show=["seconds", "CPU s/GiB", "requests"],
)


def _source(run: Run) -> memoryview:
    return np.fromfile(run.path(run.data), np.uint8).data


def _write(run: Run, fs: Any, **options: Any) -> None:
    source = _source(run)
    with fs.open(run.key("written/warm-up"), "wb") as file:
        file.write(b"warm-up")
    with run.timed(len(source)), fs.open(run.key(_NAME), "wb", **options) as file:
        for start in range(0, len(source), MIB):
            file.write(source[start : start + MIB])
    checks.same_upload(run, _NAME, source)


@workload.contender("cisternfs")
def cisternfs(run: Run) -> None:
    _write(run, clients.cisternfs(run))


@workload.contender("gcsfs", note="block_size of 64 MiB, no checksum")
def gcsfs(run: Run) -> None:
    _write(run, clients.gcsfs(run), block_size=64 * MIB)


@workload.contender("probe", limit=True, note="32 parts at once on " + probe.NOTE)
def bare(run: Run) -> None:
    source = _source(run)
    step = -(-len(source) // 32)
    parts = {f"written/{at}": source[at : at + step] for at in range(0, len(source), step)}

    def upload(client: probe.Client, name: str) -> None:
        target = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={name}"
        client.call(f"POST {target}", parts[name])

    with run.timed(len(source)):
        probe.in_parallel(run, upload, list(parts), 32)
    first = next(iter(parts))
    checks.same_upload(run, first, parts[first])
