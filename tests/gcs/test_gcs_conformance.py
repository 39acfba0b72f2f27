import pytest

from filesystem_api import conformance


@pytest.mark.parametrize("check", conformance.CHECKS, ids=str)
@pytest.mark.parametrize("kind", ["flat", "hierarchical"])
def test_plugin_conforms(make_bucket, kind, check):
    bucket = make_bucket({"hierarchical": kind == "hierarchical"})
    check.run(bucket.fs, bucket.path("folder"))
    assert bucket.names() == []
