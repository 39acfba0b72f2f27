"""Whether the disk tier slows as it fills. Unshaped, so that no round trip hides its cost."""

import random

from benchmarks import GIB, KIB, MIB, UNSHAPED, Run, Store, Target, Workload, checks, clients

_BLOCKS = {"cisternfs 1,000 blocks": 1_000, "cisternfs 10,000 blocks": 10_000}
_FEW, _MANY = _BLOCKS
_READ_BYTES = 4 * KIB
# Far enough apart to be stored and indexed one by one, and not as a run.
_STRIDE_BYTES = MIB


def prepare(store: Store) -> str:
    return store.repeated(store.blob(store.scaled(GIB)), 10)


workload = Workload(
    "start-up and 1,000 lookups in a disk tier, and in one with ten times the blocks",
    prepare,
    profile=UNSHAPED,
    targets=[
        # Looser, because start-up is one event of a few milliseconds.
        Target("start-up seconds", at_most=1.5, of=_MANY, against=[_FEW]),
        Target("lookups seconds", at_most=1.25, of=_MANY, against=[_FEW]),
        Target("lookups MB pulled", at_most=0, of=_MANY),
    ],
    touch_bytes=256 * MIB,
    show=["start-up peak MiB"],
)


def _offsets(run: Run) -> list[int]:
    return [index * _STRIDE_BYTES for index in range(run.scaled(_BLOCKS[run.contender]))]


def fill(run: Run) -> None:
    fs = clients.cisternfs(run, read_cache_dir=str(run.scratch))
    offsets = _offsets(run)
    with fs.open(run.key(run.data)) as file:
        for offset in random.Random(0).sample(offsets, len(offsets)):
            file.seek(offset)
            file.read(_READ_BYTES)


@workload.contender(_MANY, setup=fill)
@workload.contender(_FEW, setup=fill)
def look_up(run: Run) -> None:
    from cisternfs import CisternFileSystem

    # Another tier takes the cost of imports, which does not depend on the size.
    clients.cisternfs(run, read_cache_dir=str(run.scratch.with_suffix(".warm-up")))
    offsets = random.Random(1).sample(_offsets(run), run.scaled(_BLOCKS[_FEW]))
    with run.timed(phase="start-up"):
        fs = CisternFileSystem(**run.storage_options(read_cache_dir=str(run.scratch)))
        file = fs.open(run.key(run.data))
        file.seek(offsets[0])
        pieces = [file.read(_READ_BYTES)]
    with file, run.timed(phase="lookups"):
        for offset in offsets[1:]:
            file.seek(offset)
            pieces.append(file.read(_READ_BYTES))
    for offset, piece in zip(offsets, pieces, strict=True):
        checks.same_bytes(run, run.data, piece, offset, offset + _READ_BYTES)
