"""Which records each lane reads in an epoch. A lane is one loader worker of one rank. No I/O.

With counts, the shards in the epoch's order form one line of samples. Each rank takes an equal
stretch of it, and every rank cuts its stretch among its workers at the same places, so all make
the same number of batches whatever the batch size.

Without counts, whole shards are dealt to the lanes. That cannot be even, so it is used only where
it need not be: on a single rank, or where each lane cycles until it has met a quota.
"""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cisternfs.data._index import Count
from cisternfs.data._order import Indices, key_of, permutation
from cisternfs.data._streams import ENDLESS, Segment


class Lane(NamedTuple):
    rank: int
    world_size: int
    worker: int
    workers: int
    """0 for the rank's own process."""

    def part(self, samples: int) -> range:
        """Return this worker's part of its rank's samples."""
        each, extra = divmod(samples, max(self.workers, 1))
        start = each * self.worker + min(self.worker, extra)
        return range(start, start + each + (self.worker < extra))


def per_rank(samples: int, world_size: int, pad: bool) -> int:
    return -(-samples // world_size) if pad else samples // world_size


@dataclass
class Plan:
    files: int
    counts: Sequence[Count] | None
    shuffle: bool
    seed: int
    samples_per_epoch: int | None
    pad: bool

    @property
    def is_endless(self) -> bool:
        return self.counts is None and self.samples_per_epoch is not None

    def epoch_samples(self) -> int | None:
        if self.samples_per_epoch is None and self.counts is not None:
            return sum(count.samples for count in self.counts)
        return self.samples_per_epoch

    def quota(self, lane: Lane) -> int | None:
        """Return how many samples the lane must give, or `None` for as many as it finds."""
        if lane.world_size == 1 and self.samples_per_epoch is None:
            return None
        return len(lane.part(per_rank(self.epoch_samples() or 0, lane.world_size, self.pad)))

    def segments(self, lane: Lane, epoch: int) -> Iterator[Segment]:
        if self.counts is not None:
            return self._counted(self.counts, lane, epoch)
        workers = max(lane.workers, 1)
        number, lanes = lane.rank * workers + lane.worker, lane.world_size * workers
        if self.samples_per_epoch is None:
            return _dealt(self._order(epoch), number, lanes, share=self.files < lanes)
        return self._cycled(number, lanes, epoch)

    def _order(self, *turn: int) -> Indices:
        if self.shuffle:
            return permutation(self.files, key_of("shards", self.seed, *turn))
        return np.arange(self.files)

    def _cycled(self, number: int, lanes: int, epoch: int) -> Iterator[Segment]:
        for cycle in itertools.count():
            # Lanes move on with each cycle and epoch, so none is stuck with a tiny shard.
            order = np.roll(self._order(epoch, cycle), -(epoch * lanes % self.files))
            yield from _dealt(order, (number + cycle) % lanes, lanes, share=True)

    def _counted(self, counts: Sequence[Count], lane: Lane, epoch: int) -> Iterator[Segment]:
        sizes = np.array([count.samples for count in counts], np.int64)
        total = int(sizes.sum())
        share = per_rank(self.epoch_samples() or 0, lane.world_size, self.pad)
        part = lane.part(share)
        # Epochs of a chosen length follow each other along an endless line of whole cycles.
        origin = epoch * (share * lane.world_size if self.samples_per_epoch else total)
        position, left = origin + lane.rank * share + part.start, len(part)
        if lane.rank == lane.worker == 0:  # Somebody must report a shard that is all damage.
            yield from (Segment(int(file)) for file in np.flatnonzero(sizes == 0))
        while left:
            cycle, offset = divmod(position, total)
            order = self._order(cycle if self.samples_per_epoch else epoch)
            ends = np.cumsum(sizes[order])
            for index in range(int(np.searchsorted(ends, offset, "right")), self.files):
                file = int(order[index])
                first = offset - (int(ends[index]) - counts[file].samples)
                if taken := min(counts[file].samples - first, left):
                    yield _stretch(file, counts[file], first, first + taken)
                offset, position, left = offset + taken, position + taken, left - taken
                if not left:
                    break


def _dealt(order: Indices, lane: int, lanes: int, share: bool) -> Iterator[Segment]:
    """If `share`, the shards of a last, short round are each read by several lanes, in turns."""
    spare = len(order) % lanes if share else 0
    whole = len(order) - spare
    for file in order[lane:whole:lanes]:
        yield Segment(int(file))
    if spare:
        turn, index = divmod(lane, spare)
        readers = len(range(index, lanes, spare))
        yield Segment(int(order[whole + index]), range(turn, ENDLESS, readers))


def _stretch(file: int, count: Count, first: int, stop: int) -> Segment:
    marks, number = count.marks, operator.itemgetter(0)
    before = bisect.bisect_right(marks, first, key=number)
    record, start = marks[before - 1] if before else (0, 0)
    if stop == count.samples:  # Read on to the end, where the file's checksum is compared.
        return Segment(file, range(first, ENDLESS), record, start)
    after = bisect.bisect_left(marks, stop, key=number)
    return Segment(
        file, range(first, stop), record, start, marks[after][1] if marks[after:] else None
    )
