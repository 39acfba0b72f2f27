"""What the C plugin boundary costs, on a file in the page cache.

The example plugin also checks the file's version after each read.
"""

import mmap
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks import MIB, Run, Target, Workload, checks
from filesystem_api import Filesystem, get_include, registry

_SOURCES = Path(__file__).parents[2] / "examples" / "c_plugin"
_PASSES = 16

workload = Workload(
    "reads of 1 MiB through a local 256 MiB file, 16 times",
    lambda store: store.blob(store.scaled(256 * MIB)),
    targets=[Target("MB/s", at_least=0.9, against=["os.preadv"])],
    touch_bytes=0,
    show=["seconds"],
)


def build(run: Run) -> None:
    flags = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-I", get_include()]
    sources = sorted(_SOURCES.glob("*.c"))
    subprocess.run(["cc", *flags, "-o", run.scratch / "mount.so", *sources], check=True)


def measure(run: Run, read: Callable[[int, memoryview], int]) -> None:
    # Mapped, so that it is aligned alike in both contenders.
    out = memoryview(mmap.mmap(-1, run.scaled(MIB), mmap.MAP_PRIVATE))
    starts = range(0, run.size(run.data), len(out))
    # The timed reads overwrite each other, so the same reads are checked in a pass of their own.
    for start in starts:
        checks.same_bytes(run, run.data, out[: read(start, out)], start, start + len(out))
    with run.timed() as timing:
        timing.nbytes = sum(read(start, out) for _ in range(_PASSES) for start in starts)
    checks.require(timing.nbytes == _PASSES * run.size(run.data), f"Read {timing.nbytes} bytes")


@workload.contender("cisternfs", setup=build, note="examples/c_plugin, pinned to a version")
def through_plugin(run: Run) -> None:
    fs = Filesystem(registry.load_library(run.scratch / "mount.so"))
    path = str(run.path(run.data).resolve())
    version = fs.stat(path).version
    with fs.new_random_access_file(path) as file:
        measure(run, lambda start, out: file.read(start, out, version).length)


@workload.contender("os.preadv", limit=True)
def preadv(run: Run) -> None:
    with run.path(run.data).open("rb", buffering=0) as file:
        descriptor = file.fileno()
        measure(run, lambda start, out: os.preadv(descriptor, [out], start))
