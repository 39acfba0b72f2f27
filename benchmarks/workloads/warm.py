"""Large reads from the RAM cache. The object is too large for the processor's caches."""

import numpy as np

from benchmarks import MIB, Run, Target, Workload, checks, clients

_PASSES = 4

workload = Workload(
    "readinto of 1 MiB through a cached 256 MiB object, four times",
    lambda store: store.blob(store.scaled(256 * MIB)),
    targets=[Target("MB/s", at_least=0.5, against=["memory copy"])],
    touch_bytes=0,
    show=["seconds", "MB pulled"],
)


@workload.contender("cisternfs")
def readinto(run: Run) -> None:
    size, out = run.size(run.data), memoryview(bytearray(run.scaled(MIB)))
    with clients.cisternfs(run).open(run.key(run.data)) as file:
        while file.readinto(out):
            pass
        with run.timed() as timing:
            for _ in range(_PASSES):
                file.seek(0)
                while count := file.readinto(out):
                    timing.nbytes += count
        checks.require(timing.nbytes == _PASSES * size, f"Read {timing.nbytes} bytes")
        # The timed reads overwrote each other, so the same reads are checked in one more pass.
        for start in range(file.seek(0), size, len(out)):
            checks.same_bytes(run, run.data, out[: file.readinto(out)], start, start + len(out))


@workload.contender("memory copy", limit=True)
def copy(run: Run) -> None:
    source = np.fromfile(run.path(run.data), np.uint8).data
    out = memoryview(bytearray(run.scaled(MIB)))
    starts = range(0, len(source) - len(out) + 1, len(out))
    with run.timed(_PASSES * len(starts) * len(out)):
        for _ in range(_PASSES):
            for start in starts:
                out[:] = source[start : start + len(out)]
    checks.same_bytes(run, run.data, out, starts[-1], starts[-1] + len(out))
