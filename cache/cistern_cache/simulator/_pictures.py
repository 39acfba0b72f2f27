"""Where in the most read objects the job read, and when."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cistern_cache.simulator._trace import Progress, Trace


class Picture(NamedTuple):
    name: str
    size: int
    read_bytes: int
    seconds: float
    """From the job's first read to its last."""
    reads: NDArray[np.int64]
    """How many reads covered each cell, by time and then by offset."""


def hottest_objects(
    trace: Trace, count: int, shape: tuple[int, int], progress: Progress = lambda done: None
) -> list[Picture]:
    columns, rows = shape
    hottest = [each for each in trace.objects[:count].tolist() if each[1] and each[2]]
    origin = min(stream.process.epoch_ns + stream.first_ns for stream in trace.streams.values())
    last = max(stream.process.epoch_ns + stream.last_ns for stream in trace.streams.values())
    names: dict[int, str] = {}
    edges = {identity: np.zeros((columns, rows + 1), np.int64) for identity, _, _ in hottest}
    for stream, frame in trace.frames(progress):
        for identity, size, _ in hottest:
            for place in np.flatnonzero(frame.ids == identity):
                if identity not in names:
                    names[identity] = frame.names()[place]
                chosen = frame.is_span & (frame.object == place) & ~frame.is_hint()
                elapsed = frame.time_ns[chosen] + (stream.process.epoch_ns - origin)
                column = np.clip(elapsed / (last - origin + 1) * columns, 0, columns - 1)
                for offsets, beyond, change in ((frame.first, 0, 1), (frame.second - 1, 1, -1)):
                    row = np.minimum(offsets[chosen] * rows // size + beyond, rows)
                    np.add.at(edges[identity], (column.astype(int), row), change)
    seconds = (last - origin) / 1e9
    return [
        Picture(names[identity], size, read, seconds, edges[identity].cumsum(axis=1)[:, :rows])
        for identity, size, read in hottest
    ]
