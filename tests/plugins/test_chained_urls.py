"""`cistern::` puts the cache in front of the next link of an fsspec URL."""

import pickle

import fsspec
from fsspec.registry import _registry

import cisternfs


def test_s3_is_read_through_the_cache(s3, s3_options):
    s3.pipe("models/chained/a.txt", b"abc")
    fs, path = fsspec.url_to_fs("cistern::s3://models/chained/a.txt", s3=s3_options)
    assert (path, fs.cat_file(path)) == ("models/chained/a.txt", b"abc")
    before = fs.stats()
    with fsspec.open("cistern::s3://models/chained/a.txt", "rt", s3=s3_options) as file:
        assert file.read() == "abc"
    assert fs.stats()["hit_bytes"] == before["hit_bytes"] + 3
    assert fs.stats()["fetched_bytes"] == before["fetched_bytes"]
    assert fs.glob("models/chained/*.txt") == [path]
    assert pickle.loads(pickle.dumps(fs)).cat_file(path) == b"abc"


def test_settings_go_to_the_cache_and_other_options_to_the_backend(web):
    (web.root / "f").write_bytes(b"abc")
    options = {"read_cache_max_size_mb": 0, "http": {"headers": {"X-Key": "k"}}}
    fs, path = fsspec.url_to_fs(f"cistern::http://{web.host}/f", **options)
    assert [fs.cat_file(path), fs.cat_file(path)] == [b"abc", b"abc"]
    assert [request["X-Key"] for request in web.requests] == ["k", "k"]


def test_chain_to_gcs_is_the_ordinary_class(gcs_emulator, monkeypatch):
    monkeypatch.setitem(_registry, "gs", cisternfs.CisternFileSystem)
    options = {"token": "anon", "endpoint_url": gcs_emulator.url}
    fs, path = fsspec.url_to_fs("cistern::gs://bucket/key", gs=options)
    assert (fs, path) == (cisternfs.CisternFileSystem(**options), "bucket/key")
    assert fsspec.url_to_fs("gs://", **options) == (fs, "")
