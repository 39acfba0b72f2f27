"""Small reads from the RAM cache, where the cost of each call decides."""

import os
import random

from benchmarks import KIB, MIB, Run, Target, Workload, checks, clients

_READ_BYTES = 4 * KIB

workload = Workload(
    "100,000 scattered 4 KiB seeks and reads in a cached 256 MiB object",
    lambda store: store.blob(store.scaled(256 * MIB)),
    targets=[Target("us/read", at_most=5, against=["os.pread"])],
    touch_bytes=0,
    show=["MB/s", "MB pulled"],
)


def _offsets(run: Run) -> list[int]:
    starts = range(run.size(run.data) - _READ_BYTES)
    return random.Random(0).choices(starts, k=run.scaled(100_000))


@workload.contender("cisternfs")
def seek_and_read(run: Run) -> None:
    offsets = _offsets(run)
    with clients.cisternfs(run).open(run.key(run.data)) as file:
        while file.read(MIB):
            pass
        with run.timed(len(offsets) * _READ_BYTES) as timing:
            for offset in offsets:
                file.seek(offset)
                file.read(_READ_BYTES)
        # Keeping the results would cost more than reading them, so a share is read again.
        for offset in offsets[::10]:
            file.seek(offset)
            checks.same_bytes(run, run.data, file.read(_READ_BYTES), offset, offset + _READ_BYTES)
    run.record("us/read", (timing.stop - timing.start) * 1e6 / len(offsets))


@workload.contender("os.pread", limit=True, note="a local file in the page cache")
def pread(run: Run) -> None:
    offsets = _offsets(run)
    with run.path(run.data).open("rb") as file:
        descriptor = file.fileno()
        with run.timed(len(offsets) * _READ_BYTES) as timing:
            for offset in offsets:
                os.pread(descriptor, _READ_BYTES, offset)
    run.record("us/read", (timing.stop - timing.start) * 1e6 / len(offsets))
