import uuid

import pytest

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
