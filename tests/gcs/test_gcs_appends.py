import gzip
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from filesystem_api import Code, WriteOptions, code_of
from gcsfs_plugin._client import Operation

DATA = random.Random(1).randbytes(700_000)


def test_append_sends_only_the_new_bytes_and_keeps_the_metadata(bucket):
    bucket.put("log", DATA, content_type="text/plain", metadata={"run": "7"})
    bucket.write("log", b"more", append=True)
    counters = bucket.emulator.counters()
    assert (counters.bytes_received, counters.bytes_sent) == (4, 0)
    assert bucket.stored("log") == DATA + b"more"
    details = bucket.fs.stat(bucket.path("log")).details
    assert (details["contentType"], details["metadata"]) == ("text/plain", {"run": "7"})
    assert bucket.names() == ["log"]


def test_append_of_as_many_parts_as_one_compose_takes(make_bucket):
    bucket = make_bucket(write_buffer_bytes=1 << 20)
    data = (DATA * 12)[: 8 << 20]
    bucket.put("log", b"first")
    bucket.write("log", data, append=True)
    assert bucket.stored("log") == b"first" + data
    assert bucket.names() == ["log"]


@pytest.mark.parametrize(
    "fault", ["lose-reply", "apply-then-return-503", "return-503", "return-short-body"]
)
@pytest.mark.parametrize("before", [b"", b"old"])
def test_retried_append_is_applied_once(bucket, fault, before):
    if before:
        bucket.put("log", before)
    bucket.emulator.inject("compose", fault, name="log")
    bucket.write("log", b"new", append=True)
    assert bucket.stored("log") == before + b"new"


def test_racing_appenders_of_equal_bytes_all_land_despite_lost_replies(make_bucket):
    bucket = make_bucket(max_retries=1000, retry_max_delay=0.02)
    faults = ("lose-reply", "return-503", "return-reset-connection")
    bucket.emulator.inject("compose", *faults, name="log", probability=0.3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: bucket.write("log", b"x", append=True), range(24)))
    assert bucket.stored("log") == b"x" * 24
    assert bucket.names() == ["log"]


@pytest.mark.parametrize("before", [b"old", DATA], ids=len)
def test_without_compose_the_object_is_written_again(make_bucket, before):
    bucket = make_bucket({"storage_class": "COLDLINE"}, write_buffer_bytes=1 << 20)
    bucket.put("log", before, metadata={"run": "7"})
    bucket.write("log", b"new", append=True)
    assert bucket.stored("log") == before + b"new"
    assert bucket.fs.stat(bucket.path("log")).details["metadata"] == {"run": "7"}
    assert bucket.requests("compose") == []


@pytest.mark.parametrize("exists", [True, False])
def test_without_compose_an_overtaken_append_fails_loudly(make_bucket, exists):
    bucket = make_bucket({"storage_class": "COLDLINE"})
    if exists:
        bucket.put("log", b"0")
    slow = bucket.fs.new_appendable_file(bucket.path("log"))
    slow.append(b"2")
    bucket.write("log", b"1", append=True)
    with pytest.raises(OSError, match="someone else") as caught:
        slow.close()
    assert code_of(caught.value) is Code.ABORTED
    assert bucket.stored("log") == (b"01" if exists else b"1")


def test_plain_bytes_are_not_appended_to_a_gzip_object(bucket):
    bucket.put("log", gzip.compress(b"one"), content_encoding="gzip")
    with pytest.raises(OSError, match="content encoding is gzip"):
        bucket.write("log", b"two", append=True)
    encoded = WriteOptions(attributes={"content_encoding": "gzip"})
    bucket.write("log", gzip.compress(b"two"), encoded, append=True)
    assert gzip.decompress(bucket.stored("log")) == b"onetwo"


def before_next_retry(monkeypatch, action):
    """Run `action` once, between the next failed attempt and its retry."""
    retry = Operation.retry

    def interleaved(operation, reply):
        monkeypatch.setattr(Operation, "retry", retry)
        action()
        retry(operation, reply)

    monkeypatch.setattr(Operation, "retry", interleaved)


@pytest.mark.parametrize("before", [b"", b"old"])
def test_without_compose_an_equal_append_is_not_taken_for_ours(make_bucket, monkeypatch, before):
    bucket = make_bucket(append_mode="replace")
    if before:
        bucket.put("log", before)
    bucket.emulator.inject("upload", "return-503")
    before_next_retry(monkeypatch, lambda: bucket.write("log", b"x", append=True))
    with pytest.raises(OSError, match="someone else"):
        bucket.write("log", b"x", append=True)
    assert bucket.stored("log") == before + b"x"


@pytest.mark.parametrize("mode", ["compose", "replace"])
@pytest.mark.parametrize("before", [b"", b"old"])
def test_append_whose_reply_is_lost_is_found_behind_a_later_one(
    make_bucket, monkeypatch, mode, before
):
    bucket = make_bucket(append_mode=mode)
    if before:
        bucket.put("log", before)
    bucket.emulator.configure(replay_idempotent=False)
    bucket.emulator.inject(["upload", "compose"], "lose-reply", name="log")
    before_next_retry(monkeypatch, lambda: bucket.write("log", b"2", append=True))
    bucket.write("log", b"1", append=True)
    assert bucket.stored("log") == before + b"12"


@pytest.mark.parametrize("mode", ["compose", "replace"])
def test_append_that_cannot_learn_its_fate_says_so(make_bucket, monkeypatch, mode):
    bucket = make_bucket(append_mode=mode, max_retries=2)
    bucket.put("log", b"old")
    bucket.emulator.inject(["upload", "compose"], "lose-reply", name="log")
    before_next_retry(
        monkeypatch, lambda: bucket.emulator.inject("*", "return-503", name="log", forever=True)
    )
    with pytest.raises(ConnectionError, match="may have been carried out"):
        bucket.write("log", b"new", append=True)
    assert bucket.stored("log") == b"oldnew"


def test_parts_of_an_append_are_encrypted_like_the_object(bucket):
    key = "projects/p/locations/l/keyRings/r/cryptoKeys/k"
    bucket.put("log", b"old", kms_key_name=key + "/cryptoKeyVersions/1")
    bucket.write("log", b"new", append=True)
    assert [request.query.get("kmsKeyName") for request in bucket.requests("upload")] == [key]
    assert bucket.resource("log")["kmsKeyName"] == key


def test_append_can_move_a_cold_object_to_the_standard_class(bucket):
    bucket.put("log", b"old", storage_class="NEARLINE")
    options = WriteOptions(attributes={"storage_class": "STANDARD"})
    bucket.write("log", b"new", options, append=True)
    assert bucket.stored("log") == b"oldnew"
    assert bucket.resource("log")["storageClass"] == "STANDARD"
