import http.client
import random
import time

import pytest

KIB = 1024
DATA = random.Random(0).randbytes(768 * KIB)


@pytest.fixture(autouse=True)
def stored(api, gcs_emulator):
    return gcs_emulator.put("b", "x", DATA)


def test_instructions_are_consumed_in_order_by_matching_requests(api, gcs_emulator):
    gcs_emulator.inject("stat", "return-503", "pass", "return-429", name="x", after=1)
    assert api("GET", api.path("other")).status == 404
    assert api.download("x").status == 200
    assert [api("GET", api.path("x")).status for _ in range(5)] == [200, 503, 200, 429, 200]


def test_random_faults_repeat_with_their_seed(api, gcs_emulator):
    def statuses():
        gcs_emulator.clear_faults()
        gcs_emulator.inject("*", "return-500", probability=0.5, seed=3)
        return [api("GET", api.path("x")).status for _ in range(12)]

    first = statuses()
    assert (set(first), statuses()) == ({200, 500}, first)


def test_mistakes_in_an_injection_are_named(gcs_emulator):
    with pytest.raises(ValueError, match="Unknown operation 'get'"):
        gcs_emulator.inject("get", "return-503")
    with pytest.raises(ValueError, match="Unknown fault instruction 'explode'"):
        gcs_emulator.inject("download", "explode")


@pytest.mark.parametrize(("suffix", "kept"), [("", 384 * KIB), ("-after-256K", 256 * KIB)])
def test_a_broken_stream_delivers_exactly_its_start(api, gcs_emulator, suffix, kept):
    gcs_emulator.inject("download", f"return-broken-stream{suffix}")
    with pytest.raises(http.client.IncompleteRead) as caught:
        api.download("x")
    assert caught.value.partial == DATA[:kept]


def test_bodies_can_be_wrong_without_a_transport_error(api):
    def get(instruction, **headers):
        return api.download("x", {"x-goog-emulator-instructions": instruction, **headers})

    corrupt = get("return-corrupted-data")
    assert sum(a != b for a, b in zip(corrupt.body, DATA, strict=True)) == 1
    assert corrupt.headers["x-goog-hash"] == get("pass").headers["x-goog-hash"]
    assert get("return-short-body-after-10B").body == DATA[:10]
    assert len(get("return-long-body").body) == len(DATA) + KIB
    whole = get("ignore-range+omit-hash", Range="bytes=0-1")
    assert (whole.status, whole.body, whole.headers["x-goog-hash"]) == (200, DATA, None)
    assert api("GET", get("redirect").headers["location"]).body == DATA


def test_stalls_hold_back_headers_or_body(api, gcs_emulator):
    gcs_emulator.inject("download", "stall-always", "stall-for-0.1s-after-1K")
    with pytest.raises(TimeoutError):
        api("GET", "/b/x", timeout=0.1)
    start = time.monotonic()
    assert api.download("x").body == DATA
    assert time.monotonic() - start >= 0.09


def test_a_reset_does_nothing_but_a_lost_reply_takes_effect(api, gcs_emulator):
    gcs_emulator.inject("upload", "return-reset-connection", "lose-reply", "apply-then-return-503")
    for name in ("reset", "lost"):
        with pytest.raises(ConnectionError):
            api.upload(name, b"1")
    assert api.upload("late", b"1").status == 503
    assert gcs_emulator.names("b") == ["late", "lost", "x"]


def test_an_upload_fault_waits_for_its_offset_and_keeps_what_came_before(api, gcs_emulator):
    gcs_emulator.inject("upload", "return-503-after-512K")
    session = api.session("y")
    assert api.chunk(session, 0, DATA[: 256 * KIB]).status == 308
    assert api.chunk(session, 256 * KIB, DATA[256 * KIB :], len(DATA)).status == 503
    assert api.chunk(session, 0, b"").headers["range"] == f"bytes=0-{512 * KIB - 1}"
    gcs_emulator.inject("upload", "return-broken-stream-final-chunk-after-10B", "accept-only-5B")
    with pytest.raises(ConnectionError):
        api.chunk(session, 512 * KIB, DATA[512 * KIB :], len(DATA))
    offset = 512 * KIB + 10
    partial = api.chunk(session, offset, DATA[offset:], len(DATA))
    assert (partial.status, partial.headers["range"]) == (308, f"bytes=0-{offset + 4}")
    assert api.chunk(session, offset + 5, DATA[offset + 5 :], len(DATA)).status == 200
    assert gcs_emulator.get("b", "y") == DATA


def test_another_client_can_get_there_first(api, gcs_emulator, stored):
    gcs_emulator.inject("download", "overwrite-object", "pass", "delete-object")
    assert api.download("x", ifGenerationMatch=stored["generation"]).status == 412
    assert api.download("x").body[0] == DATA[0] ^ 0xFF
    assert api.download("x").status == 404


def test_a_retry_test_affects_only_requests_that_carry_its_id(api):
    body = {"instructions": {"storage.objects.get": ["return-503"]}, "transport": "HTTP"}
    test = api("POST", "/retry_test", body, {"Content-Type": "application/json"}).json
    path, header = f"/retry_test/{test['id']}", {"x-retry-test-id": test["id"]}
    assert (api.download("x").status, api("GET", path).json["completed"]) == (200, False)
    assert [api.download("x", header).status for _ in range(2)] == [503, 200]
    assert api("GET", path).json["completed"]
    assert [api("DELETE", path).status, api("GET", path).status] == [200, 404]
