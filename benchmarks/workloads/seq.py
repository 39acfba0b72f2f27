"""A stream read in small pieces, which only read-ahead can make fast."""

from collections.abc import Callable
from typing import Any

from benchmarks import KIB, MIB, Run, Target, Workload, checks, clients, probe
from benchmarks.workloads._streams import Stream

workload = Workload(
    "read(256 KiB) through 512 MiB",
    lambda store: store.blob(store.scaled(512 * MIB)),
    targets=[
        Target("MB/s", at_least=6, against=["gcsfs", "pyarrow"]),
        Target("MB/s", at_least=6, against=["gcsfs tuned"]),
    ],
    show=["seconds", "CPU s/GiB", "peak MiB", "requests"],
)


def _read_through(run: Run, open_file: Callable[[str], Any]) -> None:
    with run.timed(run.size(run.data)), open_file(run.key(run.data)) as file:
        read = Stream(file, 256 * KIB)
    read.check(run, run.data)


@workload.contender("gcsfs", note="default settings")
@workload.contender("cisternfs")
def fsspec_file(run: Run) -> None:
    _read_through(run, clients.filesystem(run).open)


@workload.contender("gcsfs tuned", note="readahead, 128 MiB blocks, concurrency=32")
def gcsfs_tuned(run: Run) -> None:
    fs = clients.gcsfs(run)
    options = {"cache_type": "readahead", "block_size": 128 * MIB, "concurrency": 32}
    _read_through(run, lambda key: fs.open(key, **options))


@workload.contender("pyarrow", note="open_input_stream")
def pyarrow(run: Run) -> None:
    _read_through(run, clients.pyarrow(run).open_input_stream)


@workload.contender("probe", limit=True, note=probe.NOTE)
def bare(run: Run) -> None:
    with run.timed(run.size(run.data)):
        out = probe.read_object(run, run.data)
    checks.same_bytes(run, run.data, out)
