"""Fixtures that pytest finds once cisternfs is installed."""

import uuid
from collections.abc import Iterator

import pytest

from gcs_emulator import Emulator


@pytest.fixture(scope="session")
def _gcs_emulator_process() -> Iterator[Emulator]:
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def gcs_emulator(_gcs_emulator_process: Emulator, monkeypatch: pytest.MonkeyPatch) -> Emulator:
    """An empty GCS emulator, which STORAGE_EMULATOR_HOST points at."""
    emulator = _gcs_emulator_process.start()  # An earlier test may have stopped it.
    emulator.reset()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    return emulator


@pytest.fixture
def gcs_bucket(gcs_emulator: Emulator) -> str:
    """The name of an empty bucket. It is never reused, so no client has anything of it cached."""
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    gcs_emulator.create_bucket(name)
    return name
