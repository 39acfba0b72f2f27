import os

import pytest
from fsspec.registry import _registry, known_implementations
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Set before any client library is imported: by default they probe a cloud metadata address.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    """Keep the developer's own settings and credentials away from the tests."""
    for name in list(os.environ):
        if name.startswith(("GCS_", "GOOGLE_", "CISTERNFS_")):
            monkeypatch.delenv(name)


@pytest.fixture
def registry_restored(monkeypatch):
    """Undo what `register` does to fsspec and to the environment."""
    monkeypatch.setenv("CISTERNFS_REGISTER", "")
    before = [(table, dict(table)) for table in (_registry, known_implementations)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
