"""From loads to batches: the byte ranges that are requested together. No I/O.

A piece that lies in the file as it will in its target is *direct*: it downloads straight into the
target. Any other (a cast, a column slice, a GPU's, compressed data) is *staged*: it downloads into
the batch's slot and is copied from there.

A file that is loaded whole is checked against its CRC32C, so every byte of it must reach the
checksum exactly once. A cursor follows the file; what lies between tensors comes from the headers
already held or is staged and thrown away, and a load that goes back over old bytes is left out.
"""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cisternfs._staging import Device
from cisternfs.tensors._catalog import TensorFile
from cisternfs.tensors._plan import Load
from cisternfs.tensors._views import Box, View, cut


class Piece(NamedTuple):
    load: Load | None
    """`None` for bytes that only the checksum wants."""
    box: Box
    """Within the load's view."""
    view: View
    """In the file. Its span is the range to fetch."""
    direct: bool
    at: int
    """The offset in the target if direct, else in the slot."""


@dataclass(eq=False)
class Batch:
    """Pieces of one file for one device."""

    file: TensorFile
    device: Device
    checked: bool
    pieces: list[Piece] = field(default_factory=list)
    held: list[tuple[int, memoryview]] = field(default_factory=list)
    """Bytes for the checksum that need no fetching."""
    finished: list[Load] = field(default_factory=list)
    """The loads that are complete once this batch and all before it are in place."""
    nbytes: int = 0
    slot_bytes: int = 0


def make_batches(
    loads: Sequence[Load],
    checked: Collection[TensorFile],
    slot_bytes: int,
    direct_bytes: int | None,
) -> Iterator[Batch]:
    """Yield batches that stage at most `slot_bytes` and fetch about `direct_bytes` at most.

    With `direct_bytes=None` everything is staged, and the batches depend on nothing but the loads'
    views. Each file's loads must be in file order.
    """
    packer = _Packer(slot_bytes, direct_bytes)
    last = {load.entry.file: load for load in loads}
    cursors = dict.fromkeys(checked, 0)
    for load in loads:
        file, member = load.entry.file, load.entry.member
        stored = View(member.offset, (member.stored_bytes,), (1,), 1) if member else load.view
        span = stored.span
        counts = (
            file in cursors and span > 0 and stored.offset >= cursors[file] and stored.is_dense()
        )
        if counts:
            yield from packer.add_gap(load, cursors[file], stored.offset)
            cursors[file] = stored.offset + span
        yield from packer.add_load(load, stored, counts)
        if file in cursors and load is last[file]:
            yield from packer.add_gap(load, cursors[file], file.size)
        if packer.batch is None:
            packer.batch = Batch(file, load.device, False)
        packer.batch.finished.append(load)
    if packer.batch is not None:
        yield packer.batch


class _Packer:
    """Fills `batch`. Each method yields the batches that it closes."""

    def __init__(self, slot_bytes: int, direct_bytes: int | None) -> None:
        self.batch: Batch | None = None
        self._slot_bytes = slot_bytes
        self._direct_bytes = direct_bytes

    def add_load(self, load: Load, stored: View, checked: bool) -> Iterator[Batch]:
        direct_bytes = (
            self._direct_bytes if load.takes_file_bytes and not load.entry.member else None
        )
        if direct_bytes and stored.is_contiguous():
            for box, view in cut(stored, direct_bytes):
                piece = Piece(load, box, view, True, view.offset - stored.offset)
                yield from self._add(load, piece, checked)
            return
        target = View.contiguous(0, stored.shape, stored.itemsize)
        for box, view in cut(stored, self._slot_bytes):
            place = target.select(box)
            direct = bool(direct_bytes) and view.is_contiguous() and place.is_contiguous()
            yield from self._add(load, Piece(load, box, view, direct, place.offset), checked)

    def add_gap(self, load: Load, start: int, end: int) -> Iterator[Batch]:
        if start == end:
            return
        held = load.entry.file.held_bytes(start, end)
        if held is not None:
            batch = yield from self._make_room(load, True, 0, 0)
            batch.held.append((start, held))
            return
        for box, view in cut(View(start, (end - start,), (1,), 1), self._slot_bytes):
            yield from self._add(load, Piece(None, box, view, False, 0), True)

    def _add(self, load: Load, piece: Piece, checked: bool) -> Iterator[Batch]:
        span = piece.view.span
        # Aligned no more than it must be, so that neighbours in the file stay one range.
        alignment = min(piece.view.itemsize & -piece.view.itemsize, 16)
        batch = yield from self._make_room(load, checked, span, 0 if piece.direct else alignment)
        if not piece.direct:
            piece = piece._replace(at=batch.slot_bytes + -batch.slot_bytes % alignment)
            batch.slot_bytes = piece.at + span
        batch.pieces.append(piece)
        batch.nbytes += span

    def _make_room(
        self, load: Load, checked: bool, span: int, alignment: int
    ) -> Generator[Batch, None, Batch]:
        """Return a batch that can take `span` more bytes, staged ones if `alignment` is given."""
        batch = self.batch
        if batch is not None:
            same = (batch.file, batch.device, batch.checked) == (
                load.entry.file,
                load.device,
                checked,
            )
            if alignment:
                fits = batch.slot_bytes + -batch.slot_bytes % alignment + span <= self._slot_bytes
            else:
                fits = not span or batch.nbytes + span <= (self._direct_bytes or 0)
            if same and fits:
                return batch
            yield batch
        self.batch = Batch(load.entry.file, load.device, checked)
        return self.batch
