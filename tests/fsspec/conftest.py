import uuid

import pytest
from fsspec.registry import _registry, known_implementations

from cisternfs import CisternFileSystem


@pytest.fixture
def fs(gcs_emulator):
    return CisternFileSystem()


@pytest.fixture
def make_bucket(gcs_emulator):
    def make_bucket(**kind):
        name = f"made-{uuid.uuid4().hex[:12]}"
        gcs_emulator.create_bucket(name, **kind)
        return name

    return make_bucket


@pytest.fixture
def registry_restored(monkeypatch):
    """Undo what `register` does to fsspec and to the environment."""
    monkeypatch.setenv("CISTERNFS_REGISTER", "")
    before = [(table, dict(table)) for table in (_registry, known_implementations)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
