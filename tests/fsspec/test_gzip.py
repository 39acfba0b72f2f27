"""Objects with `Content-Encoding: gzip` read as their decoded bytes on every path."""

import asyncio
import gzip
import pickle
import random

import fsspec
import pytest

from cisternfs import CisternFileSystem, DataLossError

TEXT = random.Random(0).randbytes(1 << 19).hex(" ").encode()[: 1 << 20]
STORED = gzip.compress(TEXT, 1)


@pytest.fixture(params=["text/plain", "application/gzip"])
def path(request, gcs_emulator, gcs_bucket):
    """The server insists on decoding the second type itself, and then ignores ranges."""
    gcs_emulator.put(gcs_bucket, "x", STORED, content_encoding="gzip", content_type=request.param)
    return f"{gcs_bucket}/x"


def whole_by_open(fs, path, folder, **options):
    with fs.open(path, **options) as file:
        return file.read()


def whole_by_get(fs, path, folder, **options):
    fs.get(path, folder / "x", **options)
    return (folder / "x").read_bytes()


def whole_by_get_file(fs, path, folder, **options):
    fs.get_file(path, folder / "x", **options)
    return (folder / "x").read_bytes()


WAYS = {
    "open": whole_by_open,
    "get": whole_by_get,
    "get_file": whole_by_get_file,
    "cat_file": lambda fs, path, _, **options: fs.cat_file(path, **options),
    "cat": lambda fs, path, _, **options: fs.cat([path], **options)[path],
    "cat_ranges": lambda fs, path, _, **options: fs.cat_ranges([path], 0, None, **options)[0],
    "async": lambda fs, path, _, **options: asyncio.run(fs._cat_file(path, **options)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_content_is_whole_both_cold_and_cached(fs, path, tmp_path, way):
    assert [WAYS[way](fs, path, tmp_path) for _ in range(2)] == [TEXT, TEXT]
    assert fs.size(path) == len(STORED)


@pytest.mark.parametrize("way", WAYS)
def test_the_stored_bytes_can_be_asked_for(fs, gcs_emulator, gcs_bucket, tmp_path, way):
    gcs_emulator.put(gcs_bucket, "x", STORED, content_encoding="gzip")
    assert WAYS[way](fs, f"{gcs_bucket}/x", tmp_path, decode=False) == STORED
    assert WAYS[way](CisternFileSystem(decode=False), f"{gcs_bucket}/x", tmp_path) == STORED


def test_a_server_that_never_honours_ranges_is_refused(fs, gcs_emulator, gcs_bucket):
    gcs_emulator.put(gcs_bucket, "x", STORED, content_encoding="gzip")
    gcs_emulator.inject("download", "ignore-range", forever=True)
    with pytest.raises(OSError, match="Range"):
        fs.cat_file(f"{gcs_bucket}/x", 100, 200)


@pytest.mark.parametrize("ignoring_ranges", [False, True])
def test_ranges_are_slices_of_the_decoded_bytes(fs, gcs_emulator, path, ignoring_ranges):
    if ignoring_ranges:
        gcs_emulator.inject("download", "ignore-range", "ignore-range")
    assert fs.cat_file(path, 100, 200) == TEXT[100:200]
    assert fs.tail(path, 7) == TEXT[-7:]
    with fs.open(path) as file:
        assert file.size == len(TEXT)
        file.seek(len(STORED) + 1)
        assert pickle.loads(pickle.dumps(file)).read(9) == TEXT[len(STORED) + 1 :][:9]
        assert file.read() == TEXT[len(STORED) + 1 :]


def test_asking_for_gzip_compression_does_not_decode_twice(fs, path, tmp_path):
    assert whole_by_open(fs, path, tmp_path, compression="gzip") == TEXT
    with fsspec.open(f"cistern://{path}", "rt", compression="gzip") as file:
        assert file.read() == TEXT.decode()


def test_compression_still_undoes_a_layer_of_the_content(fs, gcs_emulator, gcs_bucket, tmp_path):
    gcs_emulator.put(gcs_bucket, "plain.gz", STORED)
    gcs_emulator.put(gcs_bucket, "twice.gz", gzip.compress(STORED, 1), content_encoding="gzip")
    for name in ("plain.gz", "twice.gz"):
        assert fs.cat(f"{gcs_bucket}/{name}") == STORED
        assert whole_by_open(fs, f"{gcs_bucket}/{name}", tmp_path, compression="infer") == TEXT


def test_an_encoded_object_can_be_written_and_copied(fs, gcs_bucket):
    encoded = {"fixed_key_metadata": {"content_encoding": "gzip"}}
    with fs.open(f"{gcs_bucket}/x", "wb", compression="gzip", **encoded) as file:
        file.write(TEXT[:999])
    fs.cp(f"{gcs_bucket}/x", f"{gcs_bucket}/y")
    assert fs.cat(f"{gcs_bucket}/y") == TEXT[:999]


def test_a_cut_stream_is_an_error_and_not_a_short_file(fs, gcs_emulator, gcs_bucket, tmp_path):
    gcs_emulator.put(gcs_bucket, "x", STORED[:-100], content_encoding="gzip")
    with pytest.raises(DataLossError, match="does not decode"):
        fs.get_file(f"{gcs_bucket}/x", tmp_path / "x")
    assert list(tmp_path.iterdir()) == []
