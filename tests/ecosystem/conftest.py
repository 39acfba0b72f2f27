import contextlib
import socket

import pytest

import cisternfs


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """These libraries have clients and telemetry of their own, which must stay at home."""
    resolve = socket.getaddrinfo

    def local(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost"), f"a library tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", local)


@pytest.fixture
def root(gcs_bucket, registry_restored):
    """An empty bucket's URL, in a program that has called `register`."""
    cisternfs.register()
    return f"gs://{gcs_bucket}"


@pytest.fixture
def counted(gcs_emulator):
    """Require that a block's traffic was ours: a round trip also passes when we are bypassed."""

    @contextlib.contextmanager
    def counted(*names):
        gcs_emulator.reset_counters()
        before, rise = cisternfs.stats(), {}
        yield rise
        rise.update({name: now - before.get(name, 0) for name, now in cisternfs.stats().items()})
        assert [name for name in names if rise[name] <= 0] == []
        assert rise["bytes_sent"] >= gcs_emulator.counters().bytes_received
        agents = {request.headers.get("user-agent") for request in gcs_emulator.log()}
        assert agents - {None} == {"cisternfs"}  # The calls inside a batch name none.

    return counted


@pytest.fixture
def writing(counted):
    return lambda: counted("bytes_sent")


@pytest.fixture
def reading(counted):
    return lambda: counted("read_bytes")
