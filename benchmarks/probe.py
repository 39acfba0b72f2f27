"""Bare clients, with no cache, checksum or retry: what the server and the machine allow."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import pycurl

from benchmarks import MIB, Run
from benchmarks.server.catalog import BUCKET

NOTE = "bare sockets: the server's ceiling"
_RANGE_BYTES = 8 * MIB
_Job = TypeVar("_Job")


class Client:
    """One plain HTTP connection."""

    def __init__(self, run: Run) -> None:
        address = urlsplit(run.endpoint)
        self._socket = socket.socket()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.connect((address.hostname, address.port))

    def close(self) -> None:
        self._socket.close()

    def read_into(self, name: str, start: int, out: Any) -> None:
        """Fill the byte buffer `out` from an offset in an object."""
        span = f"Range: bytes={start}-{start + len(out) - 1}\r\n"
        self._receive(out, self._send(f"GET /{BUCKET}/{name}", span, b""))

    def call(self, method_and_target: str, body: Any = b"") -> bytearray:
        length = self._send(method_and_target, f"Content-Length: {len(body)}\r\n", body)
        self._receive(reply := bytearray(length), length)
        return reply

    def _send(self, method_and_target: str, headers: str, body: Any) -> int:
        """Send a request, consume the reply's head and return the length of its body."""
        self._socket.sendall(f"{method_and_target} HTTP/1.1\r\n{headers}\r\n".encode())
        if len(body):
            self._socket.sendall(body)
        # The server sends each head in one segment, with the length as its first header.
        head = self._socket.recv(self._socket.recv(1024, socket.MSG_PEEK).index(b"\r\n\r\n") + 4)
        words = head.split()
        if not words[1].startswith(b"2"):
            raise OSError(f"{method_and_target}: status {words[1].decode()}")
        return int(words[4])

    def _receive(self, out: Any, length: int) -> None:
        if length and self._socket.recv_into(out, length, socket.MSG_WAITALL) != len(out):
            raise OSError("The reply is short")


def in_parallel(
    run: Run, action: Callable[[Client, _Job], object], jobs: Sequence[_Job], threads: int
) -> None:
    """Call `action` for each job, on threads that each have a connection."""
    _share(lambda: Client(run), action, jobs, threads)


def read_object(run: Run, name: str) -> Any:
    """Fetch 8 MiB ranges on 32 threads, straight into a new array."""
    out = np.empty(run.size(name), np.uint8)

    def fetch(client: Client, start: int) -> None:
        client.read_into(name, start, out[start : start + _RANGE_BYTES])

    in_parallel(run, fetch, range(0, len(out), _RANGE_BYTES), 32)
    return out


def drain_over_tls(run: Run, name: str) -> None:
    """Receive an object with libcurl and drop it, with no Python between the records."""

    def fetch(curl: Any, start: int) -> None:
        size = min(_RANGE_BYTES, run.size(name) - start)
        curl.setopt(pycurl.URL, f"{run.endpoint}/{BUCKET}/{name}")
        curl.setopt(pycurl.CAINFO, os.environ["SSL_CERT_FILE"])
        curl.setopt(pycurl.BUFFERSIZE, MIB // 2)
        curl.setopt(pycurl.RANGE, f"{start}-{start + size - 1}")
        curl.perform()
        if curl.getinfo(pycurl.SIZE_DOWNLOAD_T) != size:
            raise OSError("The reply is short")

    # With no callback, libcurl writes to standard output. This process has no other use for it.
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), 1)
    _share(pycurl.Curl, fetch, range(0, run.size(name), _RANGE_BYTES), 16)


def _share(
    connect: Callable[[], Any],
    action: Callable[[Any, _Job], object],
    jobs: Sequence[_Job],
    threads: int,
) -> None:
    local = threading.local()
    with contextlib.ExitStack() as connections, ThreadPoolExecutor(threads) as pool:

        def work(job: _Job) -> None:
            if not hasattr(local, "connection"):
                local.connection = connections.enter_context(contextlib.closing(connect()))
            action(local.connection, job)

        list(pool.map(work, jobs))
