import pytest

from filesystem_api import Filesystem, registry


@pytest.fixture
def posix():
    return Filesystem(registry.plugin_for("file"))
