from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

TREE = ["a", "a/", "a/b", "a/c/d", "b.txt", "c/x.txt", "c/y.bin", "é"]


@pytest.fixture
def tree(api, gcs_emulator):
    gcs_emulator.put_many("b", dict.fromkeys(TREE, b"x"))


@settings(max_examples=40)
@given(
    names=st.sets(st.text("ab/é", min_size=1, max_size=4), max_size=12),
    prefix=st.text("a/", max_size=2),
    delimiter=st.sampled_from(["", "/", "b"]),
    page=st.integers(1, 4),
)
def test_pages_add_up_to_the_folded_sorted_names(api, gcs_emulator, names, prefix, delimiter, page):
    gcs_emulator.reset()
    gcs_emulator.create_bucket("b")
    gcs_emulator.put_many("b", dict.fromkeys(names, b""))
    items, prefixes = [], set()
    for name in sorted(name for name in names if name.startswith(prefix)):
        rest = name.removeprefix(prefix)
        if delimiter and delimiter in rest:
            prefixes.add(prefix + rest.split(delimiter)[0] + delimiter)
        else:
            items.append(name)
    found = api.listing(prefix=prefix, delimiter=delimiter, maxResults=page)
    assert found == (items, sorted(prefixes))


def test_a_page_holds_at_most_1000_entries_and_is_no_snapshot(api, gcs_emulator):
    gcs_emulator.put_many("b", {f"{number:04}": b"" for number in range(1001)})
    pages = api.pages(maxResults=5000)
    assert len(next(pages)["items"]) == 1000
    gcs_emulator.put_many("b", {"0": b"", "late": b""})
    assert [item["name"] for item in next(pages)["items"]] == ["1000", "late"]


def test_a_repeated_listing_shows_changes(api, gcs_emulator):
    assert api("GET", "/storage/v1/b/b/o").json == {"kind": "storage#objects"}
    gcs_emulator.put("b", "x", b"")
    assert api.listing() == (["x"], [])


def test_offsets_are_inclusive_then_exclusive(api, tree):
    assert api.listing(startOffset="a/b", endOffset="b.txt") == (["a/b", "a/c/d"], [])


def test_a_marker_can_be_both_item_and_prefix(api, tree):
    found = api.listing(delimiter="/", includeTrailingDelimiter="true", maxResults=1)
    assert found == (["a", "a/", "b.txt", "é"], ["a/", "c/"])


def test_globs_follow_the_rules_of_gcs(api, tree):
    expected = {
        "*.txt": ["b.txt"],
        "**.txt": ["b.txt", "c/x.txt"],
        "**/?.txt": ["b.txt", "c/x.txt"],
        "c/*.{t{x,y}t,bin}": ["c/x.txt", "c/y.bin"],
        "c/[!x].*": ["c/y.bin"],
        "[a-b]": ["a"],
        r"b\.txt": ["b.txt"],
    }
    assert {glob: api.listing(matchGlob=glob)[0] for glob in expected} == expected
    for glob in ("{a/b,c}", "{a", "[a", "a" * 1025):
        assert api("GET", "/storage/v1/b/b/o", matchGlob=glob).status == 400


def test_versions_ascend_across_pages(api, gcs_emulator):
    gcs_emulator.create_bucket("v", versioning=True)
    made = [gcs_emulator.put("v", "x", b"")["generation"] for _ in range(3)]
    pages = api.pages("v", versions="true", maxResults=1)
    assert [page["items"][0]["generation"] for page in pages] == made


def test_fields_trims_the_token_too_unless_it_is_named(api, tree):
    page = api("GET", "/storage/v1/b/b/o", fields="items(name,size)", maxResults=1).json
    assert page == {"items": [{"name": "a", "size": "1"}]}


def test_pages_may_be_empty_and_prefixes_may_repeat(api, gcs_emulator, tree):
    gcs_emulator.configure(page_size=2, repeat_prefixes=True)
    gcs_emulator.inject("list", "return-empty-page")
    assert next(api.pages()).keys() == {"kind", "nextPageToken"}
    assert api.listing(delimiter="/") == (["a", "b.txt", "é"], ["a/", "a/", "c/", "c/"])


def test_the_xml_api_pages_too(api, tree):
    keys, query = [], {"list-type": 2, "max-keys": 3}
    for _ in range(3):
        page = ElementTree.fromstring(api("GET", "/b", **query).body)
        keys += [key.text for key in page.iter("Key")]
        query["continuation-token"] = page.findtext("NextContinuationToken")
    assert (keys, page.findtext("IsTruncated")) == (TREE, "false")
