import base64
import hashlib
import os
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from filesystem_api import Code, DataLossError, ListOptions, WriteOptions, code_of

CHUNK = 256 << 10
SMALL_BUDGET = {"write_buffer_bytes": 4 * CHUNK}
DATA = random.Random(0).randbytes(3 * CHUNK + 1234)
STREAM = WriteOptions(attributes={"single_stream": True})
WAYS = {
    "one request": (1000, WriteOptions()),
    "parts": (None, WriteOptions()),
    "stream": (None, STREAM),
}


@pytest.fixture
def bucket(make_bucket):
    return make_bucket({"versioning": True}, **SMALL_BUDGET)


@pytest.fixture(params=WAYS)
def way(request):
    size, options = WAYS[request.param]
    return DATA[:size], options


def generations(bucket, name):
    listed = bucket.fs.list(bucket.name, ListOptions(versions=True))
    return [info.version for info in listed if info.path == bucket.path(name)]


def assert_no_debris(bucket, *names):
    assert bucket.names() == sorted(names)
    assert bucket.emulator.open_uploads() == []
    assert bucket.fs.control("clear_parts", bucket.name, {"older_than": 0, "dry_run": True}) == []


@pytest.mark.parametrize("size", [0, 1, CHUNK])
def test_small_object_takes_one_request(bucket, size):
    bucket.write("f", DATA[:size])
    assert bucket.emulator.counters().requests == 1
    assert bucket.stored("f") == DATA[:size]


@pytest.mark.parametrize("options", [WriteOptions(), STREAM], ids=["parts", "stream"])
@pytest.mark.parametrize("size", [CHUNK + 1, 2 * CHUNK, 32 * CHUNK, 33 * CHUNK, 96 * CHUNK - 1])
def test_large_object_arrives_whole(bucket, size, options):
    data = (DATA * 32)[:size]
    bucket.write("f", data, options)
    assert bucket.stored("f") == data
    assert_no_debris(bucket, "f")


@pytest.mark.usefixtures("either_connection")
def test_attributes_reach_the_object(make_bucket, way):
    bucket = make_bucket(**SMALL_BUDGET)
    data, options = way
    attributes = {
        "content_type": "text/csv",
        "cache_control": "no-store",
        "content_language": "de",
        "content_disposition": "inline",
        "metadata": {"größe": "a\r\nb", "epoch": 3},
        "acl": "public-read",
        "kms_key_name": "projects/p/locations/l/keyRings/r/cryptoKeys/k",
    }
    bucket.write("f", data, WriteOptions(attributes=attributes | dict(options.attributes or {})))
    resource = bucket.resource("f")
    assert bucket.stored("f") == data
    assert resource["metadata"] == {"größe": "a\r\nb", "epoch": "3"}
    fields = ("contentType", "cacheControl", "contentLanguage", "contentDisposition")
    assert [resource[field] for field in fields] == ["text/csv", "no-store", "de", "inline"]
    assert resource["kmsKeyName"].startswith(attributes["kms_key_name"])
    for request in bucket.requests("upload"):
        if "upload_id" not in request.query:
            assert request.query["predefinedAcl"] == "publicRead"
            assert request.query["kmsKeyName"] == attributes["kms_key_name"]


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("f", {"contenttype": "x"}, "unknown attribute 'contenttype'"),
        ("f", {"content_type": "a\r\nX-Injected: 1"}, "one line"),
        ("f", {"metadata": {"k": "v" * 9000}}, "8 KiB"),
        ("f", {"metadata": {"k": [1]}}, "text to text"),
        ("f", {"acl": "everyone"}, "acl must be"),
        ("a\nb", {}, "line break"),
        ("x" * 1025, {}, "1024 bytes"),
        ("..", {}, "reserved"),
        ("\udc80", {}, "Unicode"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_name_or_attribute_is_refused_on_opening(bucket, name, attributes, cause):
    with pytest.raises(OSError, match=cause):
        bucket.fs.new_writable_file(bucket.path(name), WriteOptions(attributes=attributes))


def test_object_past_the_largest_size_is_refused_on_opening(bucket):
    with pytest.raises(OSError, match="5 TiB"):
        bucket.fs.new_writable_file(bucket.path("f"), WriteOptions(size_hint=(5 << 40) + 1))


def test_parts_go_up_together_while_the_caller_writes_and_stay_hidden(bucket):
    bucket.emulator.shape(latency=0.1)
    with bucket.fs.new_writable_file(bucket.path("d/f")) as file:
        file.append(DATA)
        while len(bucket.names()) < 3:
            time.sleep(0.01)
        assert bucket.emulator.counters().peak_concurrency >= 2
        bucket.emulator.shape()
        assert list(bucket.fs.list(bucket.name)) == []
        assert list(bucket.fs.list(bucket.name, ListOptions(recursive=True))) == []
    assert_no_debris(bucket, "d/f")


def test_abort_leaves_the_old_object_and_nothing_else(bucket, way):
    data, options = way
    bucket.put("f", b"old")
    with pytest.raises(KeyError), bucket.fs.new_writable_file(bucket.path("f"), options) as file:
        file.append(data)
        raise KeyError
    assert bucket.stored("f") == b"old"
    assert_no_debris(bucket, "f")


@pytest.mark.parametrize("after", range(4))
@pytest.mark.parametrize("options", [WriteOptions(), STREAM], ids=["parts", "stream"])
def test_one_failed_chunk_fails_the_write(bucket, options, after):
    bucket.put("f", b"old")
    bucket.emulator.inject("upload", "return-403", after=after)
    with pytest.raises(PermissionError):
        bucket.write("f", DATA, options)
    assert bucket.stored("f") == b"old"
    assert_no_debris(bucket, "f")


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("exclusive", [True, False])
@pytest.mark.parametrize("fault", ["lose-reply", "apply-then-return-503", "return-503"])
def test_retried_write_makes_exactly_one_generation(bucket, way, fault, exclusive, replay):
    data, options = way
    bucket.write("warm", DATA)
    bucket.emulator.configure(replay_idempotent=replay)
    bucket.emulator.inject("upload", *[fault, "pass"] * 4)
    bucket.emulator.inject("compose", fault, name="f")
    bucket.write("f", data, options._replace(exclusive=exclusive))
    assert bucket.stored("f") == data
    assert len(generations(bucket, "f")) == 1
    assert bucket.fs.counters()["retries"] >= 1
    assert_no_debris(bucket, "f", "warm")


def test_retry_of_a_plain_write_carries_a_precondition(bucket):
    old = bucket.put("f", b"old")["generation"]
    bucket.emulator.inject("upload", "return-503")
    bucket.write("f", b"new")
    assert [r.generation for r in bucket.requests("upload")] == [None, int(old)]


def test_equal_bytes_with_other_metadata_are_not_taken_for_our_write(bucket):
    bucket.put("f", b"same", metadata={"from": "before"})
    bucket.emulator.inject("upload", "return-503")
    bucket.write("f", b"same")
    assert "metadata" not in bucket.resource("f")


def test_someone_elses_empty_lock_is_never_taken_for_ours(bucket):
    bucket.put("lock", content_type="application/octet-stream")
    bucket.emulator.inject("upload", "return-503")
    with pytest.raises(FileExistsError):
        bucket.write("lock", b"", WriteOptions(exclusive=True))


@pytest.mark.parametrize("unaligned", ["trim", "refuse"])
@pytest.mark.parametrize(
    "faults",
    [
        ["accept-only-256K"],
        ["accept-only-1000B", "accept-only-0B", "accept-only-300K"],
        ["pass", "accept-only-1B"],
        ["return-503-after-256K"],
        ["return-503-after-700K", "return-408"],
        ["return-broken-stream-final-chunk-after-100B"],
        ["return-reset-connection", "lose-reply", "lose-reply"],
    ],
    ids=" ".join,
)
def test_stream_resumes_from_what_the_server_kept(make_bucket, faults, unaligned):
    bucket = make_bucket({"versioning": True}, write_buffer_bytes=8 * CHUNK)
    bucket.emulator.configure(unaligned_chunk=unaligned)
    bucket.emulator.inject("upload", *faults)
    bucket.write("f", DATA, STREAM)
    assert any(request.fault for request in bucket.requests("upload"))
    assert bucket.stored("f") == DATA
    assert len(generations(bucket, "f")) == 1
    assert base64.b64decode(bucket.resource("f")["md5Hash"]) == hashlib.md5(DATA).digest()


def test_expired_session_fails_the_write_without_showing_its_url(bucket):
    with pytest.raises(OSError, match="session has expired") as caught:
        file = bucket.fs.new_writable_file(bucket.path("f"), STREAM)
        file.append(DATA)
        bucket.emulator.expire_uploads()
        file.close()
    assert "upload_id" not in str(caught.value)
    assert bucket.names() == []


@pytest.mark.parametrize("size", [1000, None], ids=["one request", "parts"])
def test_bytes_damaged_once_on_the_way_are_sent_again(bucket, size):
    bucket.emulator.inject("upload", "return-corrupted-data")
    bucket.write("f", DATA[:size])
    assert bucket.stored("f") == DATA[:size]


def test_damaged_bytes_are_never_published(bucket, way):
    bucket.put("f", b"old")
    bucket.emulator.inject("upload", "return-corrupted-data", forever=True)
    with pytest.raises(DataLossError):
        bucket.write("f", *way)
    assert bucket.stored("f") == b"old"
    assert_no_debris(bucket, "f")


@pytest.mark.parametrize("fault", ["return-corrupted-data", "return-corrupted-data+omit-hash"])
def test_wrongly_joined_parts_are_reported(bucket, fault):
    bucket.emulator.inject("compose", fault, name="f")
    with pytest.raises(DataLossError):
        bucket.write("f", DATA)


def test_exclusive_write_loses_at_close(bucket, way):
    data, options = way
    file = bucket.fs.new_writable_file(bucket.path("f"), options._replace(exclusive=True))
    file.append(data)
    bucket.put("f", b"theirs")
    with pytest.raises(FileExistsError):
        file.close()
    assert bucket.stored("f") == b"theirs"
    assert_no_debris(bucket, "f")


@pytest.mark.parametrize(
    ("settings", "denied", "in_parts"),
    [
        ({}, ["bucket_get"], True),
        ({}, ["delete"], False),
        ({}, ["compose"], False),
        ({}, ["bucket_get", "delete", "compose", "stat", "list", "layout"], False),
        ({"storage_class": "NEARLINE"}, [], False),
        ({"storage_class": "ARCHIVE"}, ["bucket_get"], False),
        ({"retention_seconds": 100}, [], False),
    ],
)
def test_parts_are_used_only_where_allowed_and_free(make_bucket, settings, denied, in_parts):
    bucket = make_bucket(settings, token="secret", **SMALL_BUDGET)
    bucket.emulator.require_token("secret", deny=denied)
    bucket.write("f", DATA)
    assert bucket.stored("f") == DATA
    assert ("componentCount" in bucket.resource("f")) == in_parts
    assert bucket.names() == ["f"]


def test_zonal_bucket_refuses_writes_clearly(make_bucket, way):
    bucket = make_bucket({"zonal": True}, **SMALL_BUDGET)
    with pytest.raises(OSError, match=r"zonal bucket.*gRPC") as caught:
        bucket.write("f", *way)
    assert code_of(caught.value) is Code.UNIMPLEMENTED


def test_many_open_writers_share_one_budget_without_deadlock(bucket):
    files = [bucket.fs.new_writable_file(bucket.path(f"f{i:02}")) for i in range(30)]
    data = memoryview(DATA[: CHUNK + 60_000])
    bucket.write("f00", data)
    tracemalloc.start()
    for start in range(0, len(data), 100_000):
        for file in files:
            file.append(data[start : start + 100_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for file in files:
        file.close()
    assert peak < 2 * SMALL_BUDGET["write_buffer_bytes"]
    assert [bucket.stored(name) for name in bucket.names()] == [data] * 30


def test_threads_write_through_a_budget_smaller_than_their_number(bucket):
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda i: bucket.write(f"f{i:02}", DATA[i:]), range(12)))
    assert [bucket.stored(name) for name in bucket.names()] == [DATA[i:] for i in range(12)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_neither_publish_nor_abort(bucket):
    file = bucket.fs.new_writable_file(bucket.path("f"))
    file.append(DATA)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(OSError):
                file.close()
            file.abort()
            bucket.write("child", DATA)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert "f" not in bucket.names()
    file.close()
    assert bucket.stored("f") == bucket.stored("child") == DATA


def test_parts_of_a_dead_upload_are_found_and_cleared_once_old(bucket):
    file = bucket.fs.new_writable_file(bucket.path("f"))
    file.append(DATA)
    while len(bucket.names()) < 3:
        time.sleep(0.01)
    bucket.put("kept")
    assert bucket.fs.control("clear_parts", bucket.name) == []
    found = bucket.fs.control("clear_parts", bucket.name, {"older_than": 0, "dry_run": True})
    assert [part["size"] for part in found] == [CHUNK] * 3
    assert bucket.fs.control("clear_parts", bucket.name, {"older_than": 0}) == found
    assert bucket.names() == ["kept"]
    with pytest.raises(FileNotFoundError):
        file.close()
    assert_no_debris(bucket, "kept")


@pytest.mark.parametrize("append", [False, True])
def test_write_can_require_the_generation_that_it_replaces(bucket, way, append):
    data, options = way
    required = {"if_generation_match": bucket.put("f", b"old")["generation"]}
    options = WriteOptions(attributes=required | dict(options.attributes or {}))
    bucket.write("f", data, options, append=append)
    with pytest.raises(OSError, match="replaced generation"):
        bucket.write("f", data[::-1], options, append=append)
    assert bucket.stored("f") == b"old" * append + data
    assert_no_debris(bucket, "f")
