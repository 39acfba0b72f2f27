import random
from xml.etree import ElementTree

import pytest

CHUNK = 256 * 1024
DATA = random.Random(0).randbytes(3 * CHUNK + 5)


def test_preconditions_guard_a_write(api, gcs_emulator):
    first = api.upload("x", b"1", ifGenerationMatch=0).json["generation"]
    assert api.upload("x", b"2", ifGenerationMatch=0).status == 412
    assert api.upload("x", b"3", ifGenerationMatch=first).status == 200
    assert api.upload("x", b"4", ifGenerationMatch=first).status == 412
    assert gcs_emulator.get("b", "x") == b"3"


@pytest.mark.parametrize(("crc32c", "status"), [(b"4waSgw==", 200), (b"AAAAAA==", 400)])
def test_checksums_are_enforced_wherever_they_are_given(api, gcs_emulator, crc32c, status):
    claim = b'"crc32c": "%s"' % crc32c
    for parts in (
        [b'{"name": "x", %s}' % claim, b"123456789"],
        [b'{"name": "x"}', b"123456789", b"{%s}" % claim],
    ):
        body = b"".join(b"--z\r\n\r\n%s\r\n" % part for part in parts) + b"--z--"
        headers = {"Content-Type": "multipart/related; boundary=z"}
        reply = api("POST", "/upload/storage/v1/b/b/o", body, headers, uploadType="multipart")
        assert reply.status == status
    header = {"X-Goog-Hash": b"crc32c=" + crc32c}
    assert api.upload("x", b"123456789", header).status == status
    assert api.chunk(api.session("x"), 0, b"123456789", 9, header).status == status
    assert gcs_emulator.names("b") == (["x"] if status == 200 else [])


def test_a_resumable_upload_appears_only_when_finalised(api, gcs_emulator):
    session = api.session("x")
    opened = api.chunk(session, 0, b"")
    assert (opened.status, opened.headers["range"]) == (308, None)
    assert api.chunk(session, 0, DATA[:CHUNK]).headers["range"] == f"bytes=0-{CHUNK - 1}"
    assert (gcs_emulator.names("b"), gcs_emulator.open_uploads()) == ([], ["b/x"])
    overlapping = bytes(CHUNK) + DATA[CHUNK:]
    done = api.chunk(session, 0, overlapping, len(DATA), method="POST")
    assert (done.status, gcs_emulator.get("b", "x")) == (200, DATA)
    assert api.chunk(session, 0, b"").json == done.json
    assert gcs_emulator.open_uploads() == []


def test_bad_chunks_are_refused_or_trimmed(api, gcs_emulator):
    session = api.session("x")
    assert api.chunk(session, CHUNK, DATA[:CHUNK]).status == 503
    assert api.chunk(session, 0, DATA[:100]).status == 400
    trimmed = api.chunk(session, 0, DATA[: CHUNK + 1], headers={"X-GUploader-No-308": "yes"})
    assert (trimmed.status, trimmed.headers["x-http-status-code-override"]) == (200, "308")
    assert trimmed.headers["range"] == f"bytes=0-{CHUNK - 1}"
    gcs_emulator.configure(unaligned_chunk="refuse")
    assert api.chunk(session, CHUNK, DATA[: CHUNK + 1]).status == 400


@pytest.mark.parametrize("size", [0, CHUNK])
def test_a_status_query_with_the_stored_length_finalises(api, size):
    session = api.session("x")
    api.chunk(session, 0, DATA[:size])
    assert api.chunk(session, 0, b"", size).json["size"] == str(size)


def test_resumable_preconditions_are_enforced_at_the_end(api, gcs_emulator):
    session = api.session("x", ifGenerationMatch=0)
    gcs_emulator.put("b", "x", b"rival")
    assert api.chunk(session, 0, b"mine", 4).status == 412
    assert gcs_emulator.get("b", "x") == b"rival"


def test_cancelled_expired_and_unknown_sessions_are_dead(api, gcs_emulator):
    cancelled, expired = api.session("x"), api.session("y")
    assert api("DELETE", cancelled).status == 499
    assert api.chunk(cancelled, 0, b"").status == 410
    gcs_emulator.expire_uploads()
    assert api.chunk(expired, 0, b"").status == 410
    assert api.chunk(expired + "x", 0, b"").status == 404


def test_the_xml_api_writes_copies_and_deletes(api, gcs_emulator):
    assert api("PUT", "/b/d/x", b"1", {"x-goog-meta-k": "v"}).status == 200
    assert api("PUT", "/b/y", b"", {"x-goog-copy-source": "b/d/x"}).status == 200
    assert api("GET", "/b/y").headers["x-goog-meta-k"] == "v"
    start = api("POST", "/b/z", b"", {"x-goog-resumable": "start"})
    assert (start.status, api.chunk(start.headers["location"], 0, b"2", 1).status) == (201, 200)
    assert api("DELETE", "/b/d/x").status == 204
    assert gcs_emulator.names("b") == ["y", "z"]


def test_xml_multipart_checks_its_parts_at_completion(api, gcs_emulator):
    assert api("POST", "/b/x?uploads", b"", {"x-goog-if-generation-match": "0"}).status == 400
    upload = ElementTree.fromstring(api("POST", "/b/x?uploads").body).findtext("{*}UploadId")
    parts = {3: b"end", 1: bytes(5 << 20), 2: b"small"}
    etags = {
        number: api("PUT", "/b/x", data, partNumber=number, uploadId=upload).headers["etag"]
        for number, data in parts.items()
    }

    def complete(*numbers):
        listed = "".join(
            f"<Part><PartNumber>{n}</PartNumber><ETag>{etags.get(n)}</ETag></Part>" for n in numbers
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>"
        return api("POST", "/b/x", body, uploadId=upload)

    assert b"EntityTooSmall" in complete(1, 2, 3).body
    assert b"InvalidPartOrder" in complete(3, 1).body
    assert b"InvalidPart<" in complete(1, 4).body
    assert complete(1, 3).status == 200
    assert gcs_emulator.get("b", "x") == parts[1] + parts[3]
    assert "md5Hash" not in gcs_emulator.resource("b", "x")
    assert api("DELETE", "/b/x", uploadId=upload).status == 404


def test_an_idempotency_token_replays_the_first_reply(api):
    token = {"X-Goog-Gcs-Idempotency-Token": "t"}
    first = api.upload("x", b"1", token, ifGenerationMatch=0)
    assert api.upload("x", b"1", token, ifGenerationMatch=0).json == first.json


def test_writes_to_one_name_can_be_rate_limited(api, gcs_emulator):
    gcs_emulator.configure(write_interval=3600)
    assert [api.upload(name, b"").status for name in "xyx"] == [200, 200, 429]
