"""`cisternfs index`, and datasets that use its file."""

import json
import subprocess
import sys

import pytest

from cisternfs import DataLossError
from cisternfs.data import ShardDataset
from gcs_emulator import Emulator

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from cisternfs.cli import main; main()"


def numbers(samples):
    return [int(sample["__key__"]) for sample in samples]


def index_command(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, "index", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_index_saves_the_scan_and_lets_ranks_fetch_only_their_part(bucket, monkeypatch):
    url, index = bucket.shards([80], 100_000), bucket.url("train/index.json")
    done = index_command(url, "-o", index, "--json")
    assert json.loads(done.stdout) == {"shards": 1, "samples": 80, "bytes": 8079360, "skipped": 0}
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "0")
    for rank in range(4):
        bucket.emulator.reset_counters()
        dataset = ShardDataset(url, index=index, rank=rank, world_size=4)
        assert bucket.downloaded() == {"train/index.json"}
        expected = [bucket.payload(number, 100_000) for number in range(20 * rank, 20 * rank + 20)]
        assert [sample["bin"] for sample in dataset] == expected
        assert bucket.emulator.counters().bytes_sent < 4_300_000


def test_an_index_is_checked_against_the_shards(bucket, tmp_path):
    url, index = bucket.shards([2, 3]), tmp_path / "new/folder/counts"
    assert "5 samples in 2 shards" in index_command(url, "-o", index).stdout
    text, fresh = index.read_text(), {"stat_cache_max_age": 0}
    saved_by_an_editor = "\ufeff" + json.dumps(json.loads(text), indent=1).replace("\n", "\r\n")
    index.write_bytes(saved_by_an_editor.encode())
    assert len(ShardDataset(bucket.url("train/001.tar"), index=index)) == 3
    short_epochs = ShardDataset(url, index=index, samples_per_epoch=3)
    assert [numbers(short_epochs) for _ in range(3)] == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]
    for number, (damaged, message) in enumerate(
        [
            (text[:-9], "damaged"),
            ("[" * 100_000, "damaged"),
            ("{}", "some other JSON file"),
            (text.replace('"version":1', '"version":2'), "version 2"),
            (text.replace('"samples":2', '"samples":-2'), "damaged"),
            (text.replace("001.tar", "002.tar"), "does not list .*001.tar"),
        ]
    ):
        (tmp_path / str(number)).write_text(damaged)
        with pytest.raises(ValueError, match=message):
            ShardDataset(url, index=tmp_path / str(number))
    bucket.shards([2])
    with pytest.raises(ValueError, match=r"000\.tar, which is now at generation.*cisternfs index"):
        ShardDataset(url, index=index, storage_options=fresh)


def test_the_index_command_replaces_no_other_file_and_reports_damage(bucket, tmp_path):
    url, before = bucket.shards([2, 3]), bucket.tar({"a.txt": b"a", "b.txt": b"b"})
    done = index_command(url, "-o", bucket.put("other.tar", before))
    assert (done.returncode, bucket.emulator.get(bucket.name, "other.tar")) == (1, before)
    assert "not an index" in done.stderr
    bucket.put("train/002.tar", before[:1536])
    done = index_command(url, "-o", tmp_path / "index")
    assert done.returncode == 1 and "002.tar: record 1 at offset 1024" in done.stderr
    assert list(tmp_path.iterdir()) == []
    done = index_command(url, "-o", tmp_path / "index", "--skip-corrupt")
    assert "6 samples" in done.stdout and "skipping damage in 1" in done.stdout
    assert len(list(ShardDataset(url, index=tmp_path / "index", skip_corrupt=True))) == 6
    with pytest.raises(DataLossError):
        list(ShardDataset(url, index=tmp_path / "index"))


def test_an_index_never_hides_a_folder_by_taking_its_name(bucket):
    url = bucket.shards([2, 3])
    done = index_command(url, "-o", url)
    assert done.returncode == 1 and "is a directory" in done.stderr
    assert numbers(ShardDataset(url)) == list(range(5))


def test_the_endpoint_applies_to_the_index_of_local_shards(bucket, tmp_path, monkeypatch):
    (shard := tmp_path / "0.tar").write_bytes(bucket.tar({"0.bin": b""}))
    urls = [shard, bucket.shards([2])]
    with Emulator() as other:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", other.url)
        done = index_command(*urls, "-o", bucket.url("i"), "--endpoint-url", bucket.emulator.url)
        assert (done.returncode, other.counters().requests) == (0, 0), done.stderr
    assert len(json.loads(bucket.emulator.get(bucket.name, "i"))["shards"]) == 2
