import pytest

FOLDERS = "/storage/v1/b/h/folders"


@pytest.fixture
def hierarchy(api, gcs_emulator):
    gcs_emulator.create_bucket("h", hierarchical=True)
    gcs_emulator.put_many("h", {"a/b/x": b"1", "a/y": b"2", "ab": b"3"})


def test_folders_outlive_their_objects_and_list_only_on_request(api, gcs_emulator, hierarchy):
    assert api("GET", "/storage/v1/b/h/storageLayout").json["hierarchicalNamespace"]["enabled"]
    assert api("DELETE", f"{FOLDERS}/a%2Fb%2F").status == 409
    gcs_emulator.delete("h", "a/b/x")
    query = {"bucket": "h", "prefix": "a/", "delimiter": "/"}
    assert api.listing(**query) == (["a/y"], [])
    assert api.listing(**query, includeFoldersAsPrefixes="true") == (["a/y"], ["a/b/"])
    assert api("DELETE", f"{FOLDERS}/a%2Fb%2F").status == 204
    assert api("GET", f"{FOLDERS}/a%2Fb%2F").status == 404


def test_folders_are_created_and_listed(api, hierarchy):
    assert api("POST", FOLDERS, {"name": "a/"}).status == 409
    assert api("POST", FOLDERS, {"name": "c/d/"}).status == 404
    assert api("POST", FOLDERS, {"name": "c/d/"}, recursive="true").json["name"] == "c/d/"
    assert api("POST", FOLDERS, {"name": "d/" * 51}, recursive="true").status == 400
    assert api("POST", "/storage/v1/b/b/folders", {"name": "a/"}).status == 409

    def names(**query):
        page = api("GET", FOLDERS, **query).json
        return [item["name"] for item in page["items"]], page.get("nextPageToken")

    first, token = names(pageSize=3)
    assert (first, names(pageToken=token)) == (["a/", "a/b/", "c/"], (["c/d/"], None))
    assert names(delimiter="/") == (["a/", "c/"], None)


def test_a_rename_moves_the_whole_tree_and_is_polled(api, gcs_emulator, hierarchy):
    gcs_emulator.configure(rename_polls=2)
    rename = f"{FOLDERS}/a%2F/renameTo/folders/"
    assert api("POST", rename + "a%2Fz%2F").status == 400
    assert api("POST", rename + "z" * 511 + "%2F").status == 400
    assert gcs_emulator.names("h") == ["a/b/x", "a/y", "ab"]
    operation = api("POST", rename + "z%2F").json
    path = f"/storage/v1/b/h/operations/{operation['name'].rpartition('/')[2]}"
    polls = [operation, api("GET", path).json, api("GET", path).json]
    assert [poll["done"] for poll in polls] == [False, False, True]
    assert gcs_emulator.names("h") == ["ab", "z/b/x", "z/y"]
    assert gcs_emulator.folders("h") == ["z/", "z/b/"]


def test_a_recursive_delete_spares_neighbours(api, gcs_emulator, hierarchy):
    assert api("POST", f"{FOLDERS}/a%2F/deleteRecursive").json["done"]
    assert (gcs_emulator.names("h"), gcs_emulator.folders("h")) == (["ab"], [])


def test_a_zonal_bucket_takes_only_plain_xml_writes(api, gcs_emulator):
    gcs_emulator.create_bucket("z", zonal=True)
    assert api("PUT", "/z/d/x", b"1").status == 200
    resource = gcs_emulator.resource("z", "d/x")
    assert (resource["storageClass"], "md5Hash" in resource) == ("RAPID", False)
    assert gcs_emulator.folders("z") == ["d/"]
    source = api.path("d/x", "z")
    refused = [
        api.upload("y", b"1", bucket="z"),
        api("POST", "/z/y?uploads"),
        api("POST", "/z/y", b"", {"x-goog-resumable": "start"}),
        api("POST", f"{source}/compose", {"sourceObjects": [{"name": "d/x"}]}),
        api("POST", f"{source}/rewriteTo/b/z/o/y"),
    ]
    assert [reply.status for reply in refused] == [400] * 5


def test_an_unfinalised_object_grows_within_one_generation(api, gcs_emulator):
    gcs_emulator.create_bucket("z", zonal=True)
    first = gcs_emulator.put("z", "x", b"12", finalized=False)
    grown = gcs_emulator.append("z", "x", b"34")
    assert (grown["generation"], grown["size"]) == (first["generation"], "2")
    assert "timeFinalized" not in grown
    assert api("GET", "/z/x").body == b"1234"
    final = gcs_emulator.finalize("z", "x")
    assert (final["size"], "timeFinalized" in final) == ("4", True)


def test_requester_pays_needs_a_project_that_may_be_billed(api, gcs_emulator):
    gcs_emulator.put("b", "x", b"")
    api("PATCH", "/storage/v1/b/b", {"billing": {"requesterPays": True}})
    gcs_emulator.configure(denied_projects=["theirs"])
    token = {"Authorization": "Bearer t"}
    assert api.download("x").status == 401
    error = api.download("x", token).json["error"]
    assert (error["code"], error["errors"][0]["reason"]) == (400, "userProjectMissing")
    assert api.download("x", token, userProject="theirs").status == 403
    assert api.download("x", token, userProject="mine").status == 200
    session = api.session("y", token | {"x-goog-user-project": "mine"})
    assert api.chunk(session, 0, b"1", 1).status == 200
