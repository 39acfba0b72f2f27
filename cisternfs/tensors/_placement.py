"""Targets: allocating them, copying staged pieces into them, and handing them over."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cisternfs._staging import Device, Event
from cisternfs.tensors._arena import Arena, Bytes
from cisternfs.tensors._batches import Batch, Piece
from cisternfs.tensors._catalog import Deflated
from cisternfs.tensors._frameworks import Framework
from cisternfs.tensors._plan import Load
from cisternfs.tensors._views import Box, View, as_index, overlap, whole
from filesystem_api import Code, exception_for

_INFLATE_STEP_BYTES = 1 << 20


class Placer:
    """Serves one call's loads. Batches must be placed in their order."""

    def __init__(self, framework: Framework, loads: Sequence[Load]) -> None:
        self._framework = framework
        fresh = (load for load in loads if load.target is None and load.device.is_host)
        self.arena = Arena(load.nbytes for load in fresh)
        self._inflater: _Inflater | None = None
        self._latest: dict[Device, Event | None] = {}

    def memory(self, load: Load) -> memoryview:
        """Return the bytes of a target that `takes_file_bytes`."""
        self._target(load)
        assert load.memory is not None
        return load.memory

    def place(self, batch: Batch, staged: Callable[[Piece], Bytes]) -> Event | None:
        """Start copying the staged pieces, and return when their bytes may be overwritten."""
        pairs: list[tuple[Any, Any]] = []
        for piece in batch.pieces:
            load = piece.load
            if piece.direct or load is None or not load.nbytes:
                continue
            if load.entry.member:
                self._inflate(load, load.entry.member, piece, staged(piece))
            else:
                pairs += self._pairs(load, piece.box, piece.view, staged(piece))
        if not pairs:
            return None
        event = self._latest[batch.device] = batch.device.copy(pairs)
        return event

    def results(self, load: Load) -> Iterator[tuple[str, Any]]:
        """Yield the tensors of a finished load, ready for the caller's stream, and let go of it."""
        load.device.publish(self._latest.get(load.device))
        target = self._target(load) if load.results else None
        load.target = load.memory = None
        for name, shape, view in load.results:
            assert target is not None
            if view is not None:
                first = (view.offset - load.view.offset) // view.itemsize
                yield name, self._framework.strided(target, first, view)
            else:
                yield name, (target if target.shape == shape else target.reshape(shape))

    def _target(self, load: Load) -> Any:
        if load.target is None:
            if load.device.is_host:
                data = self.arena.take(load.nbytes)
                load.memory = data.data
                load.target = self._framework.typed(data, load.dtype).reshape(load.shape)
            else:
                load.target = self._framework.empty(load.shape, load.dtype, load.device)
        return load.target

    def _pairs(self, load: Load, box: Box, view: View, data: Bytes) -> list[tuple[Any, Any]]:
        common = (None, box) if load.kept is None else overlap(box, load.kept)
        if common is None:
            return []
        source = self._framework.strided(self._framework.typed(data, load.entry.dtype), 0, view)
        if common[0] is not None:
            source = source[as_index(common[0])]
        target = self._target(load)
        if source.shape != target.shape:
            target = target[as_index(common[1])]
        return [(target, source)]

    def _inflate(self, load: Load, member: Deflated, piece: Piece, data: Bytes) -> None:
        direct = load.takes_file_bytes and load.view.is_contiguous()
        if self._inflater is None:
            span = load.view.span
            out = np.asarray(self.memory(load)) if direct else Arena([span]).take(span)
            self._inflater = _Inflater(load, member, out)
        self._inflater.feed(data)
        if piece.box[0].stop < member.stored_bytes:
            return
        out, self._inflater = self._inflater.finish(), None
        if not direct:
            event = load.device.copy(self._pairs(load, whole(load.view.shape), load.view, out))
            if event is not None:
                event.synchronize()


class _Inflater:
    """Inflates a whole zip member, to check it, and keeps the span of one load."""

    def __init__(self, load: Load, member: Deflated, out: Bytes) -> None:
        self._load = load
        self._member = member
        self._out = out
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._position = 0
        self._crc32 = 0

    def feed(self, data: Bytes) -> None:
        for start in range(0, len(data), _INFLATE_STEP_BYTES):
            pending: Any = data[start : start + _INFLATE_STEP_BYTES]
            try:
                while chunk := self._stream.decompress(pending, _INFLATE_STEP_BYTES):
                    self._keep(chunk)
                    pending = self._stream.unconsumed_tail
            except zlib.error as error:
                raise self._damaged(str(error)) from None

    def finish(self) -> Bytes:
        if (self._position, self._crc32) != (self._member.inflated_bytes, self._member.crc32):
            raise self._damaged("its size or CRC32 is not the archive's")
        return self._out

    def _keep(self, chunk: bytes) -> None:
        at = self._position - self._load.view.offset
        start, end = max(at, 0), min(at + len(chunk), len(self._out))
        if start < end:
            self._out[start:end] = np.frombuffer(chunk, np.uint8, end - start, start - at)
        self._position += len(chunk)
        self._crc32 = zlib.crc32(chunk, self._crc32)

    def _damaged(self, cause: str) -> OSError:
        entry = self._load.entry
        message = f"compressed tensor {entry.name!r} is damaged: {cause}"
        return exception_for(Code.DATA_LOSS, message, entry.file.reader.url)
