"""Access to the connection under a request, which ASGI hides and faults need."""

import asyncio
import contextlib
import math
import socket
import struct
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# How far a paced transfer may catch up after falling behind, and its shortest useful sleep.
_BURST_SECONDS = 0.02
_TIMER_SECONDS = 0.001


class Connection:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._due = 0.0
        self.lost = asyncio.Event()
        self.counted_in: object = None
        """The totals that already include this connection."""

    async def stall(self, seconds: float) -> None:
        """Wait, but not beyond the moment the client hangs up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self.lost.wait()

    def begin_transfer(self) -> None:
        self._due = time.monotonic()

    async def pace(self, size: int, rate: float) -> None:
        """Wait until `size` more bytes are due at `rate` bytes a second."""
        now = time.monotonic()
        self._due = max(self._due, now - _BURST_SECONDS) + size / rate
        if self._due - now >= _TIMER_SECONDS:
            await asyncio.sleep(self._due - now)

    async def close(self) -> None:
        """Hang up once all that was written has gone out."""
        self._transport.close()
        await self.lost.wait()

    async def reset(self) -> None:
        """Hang up at once, with a TCP reset."""
        if not self.lost.is_set():
            linger = struct.pack("ii", 1, 0)
            raw = self._transport.get_extra_info("socket")
            with contextlib.suppress(OSError):  # The client may have gone first.
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self._transport.abort()
            await self.lost.wait()


class Protocol(HttpToolsProtocol):
    """Puts a `Connection` in each request's `scope["state"]`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = Connection(transport)
        self.app_state = {"connection": self._connection}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.lost.set()
