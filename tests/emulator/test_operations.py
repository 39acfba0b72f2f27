import email

MIB = 1 << 20


def compose(api, name, sources, query=None, **body):
    sources = [{"name": source} if isinstance(source, str) else source for source in sources]
    path = f"{api.path(name)}/compose"
    return api("POST", path, {"sourceObjects": sources, **body}, **(query or {}))


def batch(api, *lines):
    parts = [
        f"--z\r\nContent-Type: application/http\r\nContent-ID: <{n}>\r\n\r\n{line} HTTP/1.1\r\n\r\n"
        for n, line in enumerate(lines)
    ]
    headers = {"Content-Type": "multipart/mixed; boundary=z"}
    return api("POST", "/batch/storage/v1", "".join(parts) + "--z--", headers)


def test_compose_appends_and_counts_components(api, gcs_emulator):
    gcs_emulator.put_many("b", {"x": b"123", "y": b"456", "z": b"789"})
    compose(api, "x", ["x", "y"])
    result = compose(api, "x", ["x", "z"], deleteSourceObjects=True).json
    assert (result["componentCount"], result["crc32c"]) == (3, "4waSgw==")
    assert "md5Hash" not in result
    assert (gcs_emulator.get("b", "x"), gcs_emulator.names("b")) == (b"123456789", ["x", "y"])


def test_compose_checks_its_sources(api, gcs_emulator):
    gcs_emulator.put("b", "x", b"1")
    gcs_emulator.put("b", "cold", b"2", storage_class="COLDLINE")
    stale = {"name": "x", "objectPreconditions": {"ifGenerationMatch": "1"}}
    for sources, status in [
        ([], 400),
        (["x"] * 33, 400),
        (["x", "cold"], 400),
        ([{"name": "x", "generation": "1"}], 404),
        ([stale], 412),
    ]:
        assert compose(api, "out", sources).status == status
    assert compose(api, "x", ["x"], {"ifGenerationMatch": 0}).status == 412
    assert gcs_emulator.names("b") == ["cold", "x"]


def test_a_composite_past_the_limit_is_refused(api, gcs_emulator):
    gcs_emulator.put("b", "x", bytes(3 * MIB))
    compose(api, "x", ["x"] * 32)
    compose(api, "x", ["x"] * 22)
    assert b"at most 64 GiB" in compose(api, "x", ["x"] * 32).body


def test_a_rewrite_has_a_resource_only_when_done(api, gcs_emulator):
    gcs_emulator.put("b", "x", bytes(MIB + 1), metadata={"k": "v"})
    path = f"{api.path('x')}/rewriteTo/b/b/o/y"
    assert api("POST", path, maxBytesRewrittenPerCall=5).status == 400
    first = api("POST", path, maxBytesRewrittenPerCall=MIB).json
    assert (first["done"], "resource" in first, gcs_emulator.names("b")) == (False, False, ["x"])
    token = first["rewriteToken"]
    assert api("POST", path, maxBytesRewrittenPerCall=2 * MIB, rewriteToken=token).status == 400
    assert api("POST", path, rewriteToken="old").status == 410
    last = api("POST", path, maxBytesRewrittenPerCall=MIB, rewriteToken=token).json
    assert (last["done"], last["resource"]["metadata"]) == (True, {"k": "v"})


def test_a_move_is_guarded_and_makes_a_new_generation(api, gcs_emulator):
    gcs_emulator.put_many("b", {"x": b"1", "y": b"2"})
    old = api("PATCH", api.path("x"), {"metadata": {"k": "v"}}).json
    move = f"{api.path('x')}/moveTo/o/"
    assert api("POST", move + "x").status == 400
    assert api("POST", move + "y", ifGenerationMatch=0).status == 412
    assert api("POST", move + "y", ifSourceGenerationMatch=1).status == 412
    new = api("POST", move + "y").json
    assert (new["metageneration"], new["metadata"]) == ("1", {"k": "v"})
    assert new["generation"] != old["generation"]
    assert (gcs_emulator.names("b"), gcs_emulator.get("b", "y")) == (["y"], b"1")


def test_a_patch_moves_the_metageneration_and_etag_only(api, gcs_emulator):
    old = gcs_emulator.put("b", "x", b"", metadata={"a": "1", "b": "2"})
    new = api("PATCH", api.path("x"), {"metadata": {"a": None}}, ifMetagenerationMatch=1).json
    assert (new["metadata"], new["generation"]) == ({"b": "2"}, old["generation"])
    assert new["etag"] != old["etag"]
    assert api("PATCH", api.path("x"), {}, ifMetagenerationMatch=1).status == 412
    assert api("PATCH", api.path("x"), {"metadata": {"a": "x" * 8192}}).status == 400


def test_a_batch_answers_each_call_in_order(api, gcs_emulator):
    gcs_emulator.put_many("b", {"x": b"", "y": b""})
    gcs_emulator.inject("delete", "return-503", name="y")
    calls = [f"DELETE {api.path(name)}" for name in ("x", "missing", "y")]
    reply = batch(api, *calls, f"GET {api.path('y')}?alt=media")
    head = f"Content-Type: {reply.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + reply.body).get_payload()
    assert [part["content-id"] for part in parts] == [f"<response-{n}>" for n in range(4)]
    assert [part.get_payload().split()[1] for part in parts] == ["204", "404", "503", "400"]
    counters = gcs_emulator.counters()
    assert (counters.requests, counters.by_operation) == (1, {"batch": 1, "delete": 3})
    assert batch(api, *[calls[2]] * 101).status == 400
    assert gcs_emulator.names("b") == ["y"]


def test_a_bucket_is_deleted_only_when_empty(api, gcs_emulator):
    assert api("POST", "/storage/v1/b", {"name": "b"}).status == 409
    assert api("POST", "/storage/v1/b", {"name": "No/Good"}).status == 400
    gcs_emulator.put("b", "x", b"")
    assert api("DELETE", "/storage/v1/b/b").status == 409
    gcs_emulator.delete("b", "x")
    assert api("DELETE", "/storage/v1/b/b").status == 204
    assert "items" not in api("GET", "/storage/v1/b").json


def test_retention_forbids_deleting_and_replacing(api, gcs_emulator):
    gcs_emulator.create_bucket("kept", retention_seconds=3600)
    gcs_emulator.put("kept", "x", b"")
    assert api("DELETE", api.path("x", "kept")).status == 403
    assert api.upload("x", b"", bucket="kept").status == 403
