import subprocess
from pathlib import Path

import pytest

from filesystem_api import Filesystem, get_include, registry

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def posix():
    return Filesystem(registry.plugin_for("file"))


@pytest.fixture(scope="session")
def cc():
    """Compile against the header, with every warning an error."""

    def run(output, *arguments):
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-I", get_include()]
        subprocess.run(["cc", *flags, "-o", output, *arguments], check=True)
        return output

    return run


@pytest.fixture(scope="session")
def mount_sources():
    return sorted((EXAMPLES / "c_plugin").glob("*.c"))


@pytest.fixture(scope="session")
def mount_library(cc, mount_sources, tmp_path_factory):
    library = tmp_path_factory.mktemp("c_plugin") / "libmount_plugin.so"
    return cc(library, "-shared", "-fPIC", "-fvisibility=hidden", "-pedantic", *mount_sources)
