"""A smoke test against gcp-storage-emulator, whose reading of GCS's protocol is not our own."""

import random
import socket
import subprocess
import sys
import time

import pytest

from cisternfs import CisternFileSystem

MIB = 1 << 20
DATA = random.Random(0).randbytes(9 * MIB + 1)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--default-bucket", "smoke"]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("server")) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            assert server.poll() is None, "the server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def fs(endpoint):
    return CisternFileSystem(
        token="anon", endpoint_url=endpoint, write_buffer_mb=8, retry_config_max_retries=3
    )


def test_small_objects_are_written_listed_moved_and_deleted(fs):
    fs.pipe({"smoke/d/a b": b"abc", "smoke/d/e/empty": b""}, metadata={"k": "v"})
    with fs.open("smoke/d/a b", "ab") as file:
        file.write(b"def")
    fs.cp("smoke/d/a b", "smoke/d/copy")
    fs.mv("smoke/d/copy", "smoke/d/moved")
    assert fs.ls("smoke/d") == ["smoke/d/a b", "smoke/d/e", "smoke/d/moved"]
    assert fs.cat("smoke/d", recursive=True) == {
        "smoke/d/a b": b"abcdef",
        "smoke/d/e/empty": b"",
        "smoke/d/moved": b"abcdef",
    }
    assert fs.getxattr("smoke/d/e/empty", "k") == "v"
    fs.rm("smoke/d", recursive=True)
    with pytest.raises(FileNotFoundError):
        fs.cat("smoke/d/moved")


@pytest.mark.parametrize("single_stream", [False, True])
def test_a_large_object_is_written_and_read_in_checked_ranges(fs, tmp_path, single_stream):
    path = f"smoke/large-{single_stream}/x"
    before = fs.stats()
    with fs.open(path, "wb", single_stream=single_stream) as file:
        file.write(DATA)
    assert fs.find(path.removesuffix("/x")) == [path]
    assert fs.cat_file(path, 5 * MIB - 3, 5 * MIB + 3) == DATA[5 * MIB - 3 : 5 * MIB + 3]
    fs.get_file(path, tmp_path / "x")
    assert (tmp_path / "x").read_bytes() == DATA
    after = fs.stats()
    assert after["bytes_sent"] - before["bytes_sent"] >= len(DATA)
    assert after["checksums_passed"] > before["checksums_passed"]
