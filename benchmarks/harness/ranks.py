"""The processes of one measurement, as the harness sees them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import IO, Any

from benchmarks.server.control import REPOSITORY
from benchmarks.server.tls import free_port


class MeasurementError(Exception):
    """A contender raised, crashed, hung or gave wrong bytes. The last line says which."""


class Ranks:
    """New processes that move in step. `close` ends them and whatever they started."""

    def __init__(self, timeout_seconds: float, foreground: bool) -> None:
        self.records: dict[str, float] = {}
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._logs: list[IO[bytes]] = []
        self._foreground = foreground
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds

    def start(self, jobs: list[Any], env: Mapping[str, str]) -> None:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"WORLD_SIZE": len(jobs), "LOCAL_WORLD_SIZE": len(jobs)}
        for rank in range(len(jobs)):
            torchrun = group | {"RANK": rank, "LOCAL_RANK": rank} if len(jobs) > 1 else {}
            ours, theirs = Pipe()
            self._connections.append(ours)
            self._logs.append(log := tempfile.TemporaryFile())  # noqa: SIM115
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.harness.child", str(theirs.fileno())],
                    cwd=REPOSITORY,
                    env={**env, **{name: str(value) for name, value in torchrun.items()}},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=None if self._foreground else log,
                    stderr=None if self._foreground else log,
                    process_group=0,
                )
            self.processes.append(process)
        for connection, job in zip(self._connections, jobs, strict=True):
            with contextlib.suppress(ConnectionError):  # `gather` reports a rank that has died.
                connection.send(job)

    def gather(self) -> tuple[str, list[Any]]:
        """Wait until all ranks have reached their next event. Return it, and each one's value."""
        arrived: dict[int, tuple[str, Any]] = {}
        while waiting := [rank for rank in range(len(self.processes)) if rank not in arrived]:
            wait([self._connections[rank] for rank in waiting], timeout=0.5)
            for rank in waiting:
                if message := self._receive(rank):
                    arrived[rank] = message
            if time.monotonic() > self._deadline:
                reason = f"No result within {self._timeout_seconds:g} s"
                raise MeasurementError(f"{self._output(waiting[0])}\n{reason}".strip())
        events, values = zip(*arrived.values(), strict=True)
        if len(set(events)) > 1:
            raise MeasurementError("Every rank must time the same blocks")
        return events[0], list(values)

    def _receive(self, rank: int) -> tuple[str, Any] | None:
        connection, process = self._connections[rank], self.processes[rank]
        # A rank's own children may hold its end open, so its death need not close the connection.
        alive = process.poll() is None
        try:
            while connection.poll():
                event, value = connection.recv()
                if event != "record":
                    return event, value
                measure, figure = value
                self.records[measure] = max(figure, self.records.get(measure, figure))
        except (EOFError, ConnectionError):
            alive = False
        if not alive:
            raise self._failure(rank)
        return None

    def proceed(self) -> None:
        for connection in self._connections:
            with contextlib.suppress(ConnectionError):
                connection.send(None)

    def join(self) -> None:
        for rank in range(len(self.processes)):
            if self._status(rank) != 0:
                raise self._failure(rank)

    def close(self) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for connection in self._connections:
            connection.close()
        for log in self._logs:
            log.close()

    def _status(self, rank: int) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.processes[rank].wait(max(self._deadline - time.monotonic(), 0))
        return None

    def _failure(self, rank: int) -> MeasurementError:
        status, output = self._status(rank), self._output(rank)
        if status != 1 or not output:  # Status 1 comes with a traceback, which says it better.
            output += "\nDid not exit" if status is None else f"\nEnded with status {status}"
        return MeasurementError(output.strip())

    def _output(self, rank: int) -> str:
        self._logs[rank].seek(0)
        return self._logs[rank].read()[-4000:].decode(errors="replace").strip()
