import pytest


@pytest.fixture(params=["local", "gs", "bridged"])
def root(request, tmp_path):
    """An empty folder: local, in a bucket, or behind a plugin that cannot append."""
    if request.param == "gs":
        return f"gs://{request.getfixturevalue('gcs_bucket')}"
    return str(tmp_path) if request.param == "local" else f"local://{tmp_path}"
