import gzip
import io
import pickle

import numpy as np
import pytest

from cisternfs import ObjectChangedError, gfile
from cisternfs.gfile import GFile


@pytest.fixture
def path(root):
    with GFile(f"{root}/file", "w") as file:
        file.write("old")
    return f"{root}/file"


def content(path):
    return GFile(path, "rb").read()


def test_reading_text_and_bytes(root):
    path, data = f"{root}/file", "hé\r\n\nlast".encode()
    with GFile(path, "wb") as file:
        file.write("hé")
        file.write(bytearray(data[3:]))
        assert file.tell() == file.size() == len(data)
    assert GFile(path).readlines() == ["hé\n", "\n", "last"]
    assert list(GFile(path, "rb")) == data.splitlines(keepends=True)
    file = GFile(path)
    assert (file.name, file.mode, file.size()) == (path, "r", len(data))
    assert (file.read(2), file.tell(), file.next()) == ("hé", 3, "\n")
    file.seek(-4, 2)
    file.seek(1, whence=1)
    assert (pickle.loads(pickle.dumps(file)).read(), file.read(), file.read()) == ("ast", "ast", "")
    file.seek(position=0)
    assert file.read() == data.decode()


def test_misuse_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'x'"):
        GFile(tmp_path / "a", "x")
    missing = GFile(tmp_path / "a")
    with pytest.raises(FileNotFoundError):
        missing.read()
    with pytest.raises(PermissionError, match="not open for writing"):
        missing.write("a")
    with pytest.raises(PermissionError, match="not open for reading"):
        GFile(tmp_path / "a", "w").read()
    with pytest.raises(TypeError):
        missing.seek(1, position=1)
    (tmp_path / "a").write_bytes("é".encode()[:1])
    with pytest.raises(UnicodeDecodeError):
        GFile(tmp_path / "a").read()


@pytest.mark.parametrize(("mode", "start"), [("w", b""), ("a", b"old"), ("r+", b"")])
def test_flush_publishes_and_writing_goes_on(path, mode, start):
    with GFile(path, mode) as file:
        file.write("1")
        assert content(path) == b"old"
        file.flush()
        assert content(path) == start + b"1"
        file.write("2")
        assert file.size() == len(start) + 2
    file.close()
    assert content(path) == start + b"12"


def test_closing_without_a_write_leaves_a_file(path):
    for name, mode, expected in [("", "a", b"old"), ("", "r+", b"old"), ("2", "a", b"")]:
        GFile(path + name, mode).close()
        assert content(path + name) == expected
    GFile(path, "w").close()
    assert content(path) == b""


def test_a_file_reads_its_own_writes(path):
    with GFile(path, "a+") as file:
        assert file.read(2) == "ol"
        file.write("er")
        assert (file.tell(), file.read()) == (2, "der")


def test_an_exception_drops_what_was_not_flushed(path):
    with pytest.raises(KeyError), GFile(path, "a") as file:
        file.write("1")
        file.flush()
        file.write("2")
        raise KeyError
    file.close()
    assert content(path) == b"old1"


def test_a_dropped_file_is_published(path):
    with pytest.warns(ResourceWarning):
        GFile(path, "w").write("new")
    assert content(path) == b"new"


def test_nothing_is_appended_after_a_failed_flush(gcs_emulator, gcs_bucket):
    file = GFile(f"gs://{gcs_bucket}/log", "w")
    file.write("1")
    file.flush()
    gcs_emulator.inject("upload", "return-403", forever=True)
    with pytest.raises(PermissionError):
        file.write("2")
        file.flush()
    gcs_emulator.clear_faults()
    for step in (lambda: file.write("3"), file.flush, file.close):
        with pytest.raises(PermissionError):
            step()
    assert gcs_emulator.get(gcs_bucket, "log") == b"1"


def test_two_appenders_lose_nothing_silently(path):
    first, second = GFile(path, "a"), GFile(path, "a")
    first.write("1")
    second.write("2")
    first.close()
    if path.startswith("local://"):
        with pytest.raises(ObjectChangedError):
            second.close()
        assert content(path) == b"old1"
    else:
        second.close()
        assert content(path) == b"old12"


@pytest.mark.parametrize("mode", ["", "compose", " Replace "])
def test_append_mode(gcs_emulator, gcs_bucket, monkeypatch, mode):
    monkeypatch.setenv("GCS_APPEND_MODE", mode)
    gcs_emulator.put(gcs_bucket, "log", bytes(10_000))
    with GFile(f"gs://{gcs_bucket}/log", "ab") as file:
        file.write(b"more")
    assert gcs_emulator.get(gcs_bucket, "log") == bytes(10_000) + b"more"
    counters, replaced = gcs_emulator.counters(), mode == " Replace "
    assert counters.bytes_received == (10_004 if replaced else 4)
    assert ("compose" in counters.by_operation) != replaced
    monkeypatch.setenv("GCS_APPEND_MODE", "composed")
    with pytest.raises(ValueError, match=r"GCS_APPEND_MODE.*compose or replace"):
        gfile.exists(f"gs://{gcs_bucket}/log")


def test_a_gzip_encoded_object_has_its_decoded_size(gcs_emulator, gcs_bucket):
    gcs_emulator.put(gcs_bucket, "z", gzip.compress(b"a" * 5000), content_encoding="gzip")
    file = GFile(f"gs://{gcs_bucket}/z")
    assert (file.size(), file.read()) == (5000, "a" * 5000)


def test_libraries_take_it_for_a_file(gcs_bucket):
    path, array = f"gs://{gcs_bucket}/file", np.arange(1000)
    for save, load in [
        (np.save, np.load),
        (np.savez, lambda file: np.load(file)["arr_0"]),
        (lambda file, value: pickle.dump(value, file), pickle.load),
    ]:
        with GFile(path, "wb") as file:
            save(file, array)
        with GFile(path, "rb") as file:
            assert np.array_equal(load(file), array)
    with io.TextIOWrapper(GFile(path, "wb"), "latin-1") as text:
        text.write("é")
    assert io.TextIOWrapper(GFile(path, "rb"), "latin-1").read() == "é"
