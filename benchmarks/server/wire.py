"""HTTP/1.1 on one connection, delayed and paced. `http.server` costs too much per request."""

import os
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

_SLICE_BYTES = 1 << 20
# How far a transfer that fell behind its rate may catch up.
_BURST_SECONDS = 0.02
# Early, so that even a read made of few requests meets a stall.
_FIRST_STALLED_READ = 20


@dataclass(frozen=True)
class Profile:
    """How the server behaves."""

    name: str
    latency_seconds: float = 0.0
    bytes_per_second: float = float("inf")
    """For each connection, in each direction."""
    tls: bool = False
    stall_every: int = 0
    """Of this many reads, one waits `stall_seconds` before its reply. 0: none does."""
    stall_seconds: float = 10.0
    keep_uploads: bool = False
    """Keep large uploads in memory, so that they can be read back. This slows the server."""


class Network:
    """What all connections share: the profile and the counters."""

    def __init__(self) -> None:
        self.profile = Profile("unshaped")
        self._lock = threading.Lock()  # Guards _counters.
        self._counters: Counter[str] = Counter()

    def count(self, name: str, amount: int = 1) -> int:
        with self._lock:
            self._counters[name] += amount
            return self._counters[name]

    def take_counters(self) -> dict[str, int]:
        with self._lock:
            counters, self._counters = self._counters, Counter()
        return counters


class HttpError(Exception):
    def __init__(self, status: int, message: str, headers: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


@dataclass
class Request:
    method: str
    path: str
    """Still percent-encoded."""
    query: dict[str, str]
    headers: dict[str, str] = field(default_factory=dict)
    """With names in lower case."""


class Connection:
    def __init__(self, sock: socket.socket, network: Network) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.network = network
        self.unread = 0
        """Bytes of the request's body that are still to be read."""
        self._socket = sock
        self._input = sock.makefile("rb")
        self._buffer = memoryview(b"")
        self._due = 0.0

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def next_request(self) -> Request | None:
        line = self._input.readline()
        if not line.endswith(b"\n"):
            return None
        method, target, _ = line.decode().split(" ")
        path, _, query = target.partition("?")
        request = Request(method, path, dict(parse_qsl(query)) if query else {})
        while line := self._input.readline().strip():
            name, _, value = line.decode().partition(":")
            request.headers[name.lower()] = value.strip()
        self.unread = int(request.headers.get("content-length", 0))
        self._due = time.monotonic()
        self.network.count("requests")
        if "expect" in request.headers:
            self._socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        return request

    def read_line(self) -> bytes:
        line = self._input.readline(self.unread)
        if not line:
            raise ConnectionError("The body ended early")
        self.unread -= len(line)
        return line

    def read_slices(self, size: int) -> Iterator[memoryview]:
        """Yield the body's next `size` bytes, in views that the next one overwrites."""
        if len(self._buffer) < min(size, _SLICE_BYTES):
            self._buffer = memoryview(bytearray(min(size, _SLICE_BYTES)))
        while size > 0:
            view = self._buffer[:size]
            if self._input.readinto(view) < len(view):
                raise ConnectionError("The body ended early")
            size -= len(view)
            self.unread -= len(view)
            self.network.count("bytes_pushed", len(view))
            yield view
            self._pace(len(view))

    def read_rest(self) -> bytes:
        return b"".join(bytes(view) for view in self.read_slices(self.unread))

    def stall_if_due(self) -> None:
        """Count a read, and hold it up if its turn has come, until the client hangs up."""
        profile = self.network.profile
        if not profile.stall_every:
            return
        if (self.network.count("reads") - _FIRST_STALLED_READ) % profile.stall_every == 0:
            self.network.count("stalled")
            hang_up = select.poll()
            hang_up.register(self._socket, select.POLLIN)
            if hang_up.poll(profile.stall_seconds * 1000):
                raise ConnectionError("The client gave up")

    def reply(self, status: int, body: bytes = b"", headers: str = "") -> None:
        self.send_head(status, len(body), headers)
        if body:
            self._pace(len(body))
            self._socket.sendall(body)

    def reply_json(self, text: str, status: int = 200, headers: str = "") -> None:
        headers += "Content-Type: application/json; charset=UTF-8\r\n"
        self.reply(status, text.encode(), headers)

    def send_head(self, status: int, length: int, headers: str) -> None:
        for _ in self.read_slices(self.unread):
            pass
        if latency := self.network.profile.latency_seconds:
            time.sleep(latency)
        self._due = time.monotonic()
        head = f"HTTP/1.1 {status} Reply\r\nContent-Length: {length}\r\n{headers}\r\n"
        self._socket.sendall(head.encode())

    def send_file(self, path: str, period: int, start: int, stop: int) -> None:
        """Send a range of the object made by repeating the file's first `period` bytes."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while start < stop:
                offset = start % period
                size = min(stop - start, period - offset, _SLICE_BYTES)
                self._pace(size)
                # Counted first, so that the count is whole by the time the client has the bytes.
                self.network.count("bytes_pulled", size)
                sent = os.sendfile(self._socket.fileno(), descriptor, offset, size)
                if sent < size:
                    self.network.count("bytes_pulled", sent - size)
                if not sent:
                    raise ConnectionError(f"{path} is shorter than its object")
                start += sent
        finally:
            os.close(descriptor)

    def _pace(self, size: int) -> None:
        now = time.monotonic()
        duration = size / self.network.profile.bytes_per_second
        self._due = max(self._due, now - _BURST_SECONDS) + duration
        if self._due > now:
            time.sleep(self._due - now)
