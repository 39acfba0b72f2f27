import pytest
import trustme

from filesystem_api import Filesystem
from gcs_emulator import Emulator
from gcsfs_plugin import _transport, plugin
from gcsfs_plugin._fallback import CallbackConnection


class Bucket:
    """A bucket, seen both through the plugin and from behind the server."""

    def __init__(self, emulator, name, **options):
        self.emulator = emulator
        self.name = name
        quick = {"endpoint_url": emulator.url, "retry_initial_delay": 0.001}
        self.fs = Filesystem(plugin, quick | options)

    def path(self, name):
        return f"{self.name}/{name}"

    def put(self, name, data=b"", **fields):
        return self.emulator.put(self.name, name, data, **fields)

    def stored(self, name):
        return self.emulator.get(self.name, name)

    def resource(self, name):
        return self.emulator.resource(self.name, name)

    def names(self):
        return self.emulator.names(self.name)

    def read(self, name, offset=0, size=1 << 20, version=None):
        out = memoryview(bytearray(size))
        with self.fs.new_random_access_file(self.path(name)) as file:
            length, info = file.read(offset, out, version)
        return bytes(out[:length]), info

    def write(self, name, data, *options, append=False):
        new = self.fs.new_appendable_file if append else self.fs.new_writable_file
        with new(self.path(name), *options) as file:
            file.append(data)

    def requests(self, operation):
        return [entry for entry in self.emulator.log() if entry.operation == operation]


@pytest.fixture
def make_bucket(gcs_emulator):
    """Takes the bucket's settings as a dict, and the plugin's options as keywords."""
    made = []

    def make(settings=None, emulator=gcs_emulator, **options):
        made.append(f"bucket-{len(made)}")
        emulator.create_bucket(made[-1], **settings or {})
        return Bucket(emulator, made[-1], **options)

    return make


@pytest.fixture
def bucket(make_bucket):
    return make_bucket()


@pytest.fixture(params=["native", "callbacks"])
def either_connection(request, monkeypatch):
    if request.param == "callbacks":
        monkeypatch.setattr(_transport, "connection_type", lambda: CallbackConnection)


@pytest.fixture(scope="session")
def _tls_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    with Emulator(tls=(folder / "server.pem", folder / "server.key")) as emulator:
        yield emulator, folder / "ca.pem"


@pytest.fixture
def tls_emulator(_tls_server, monkeypatch):
    """An emulator behind TLS, whose authority SSL_CERT_FILE names."""
    emulator, authority = _tls_server
    emulator.reset()
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    return emulator
