import contextlib
import sqlite3

import pytest

from filesystem_api import Filesystem, Registry, conformance


@pytest.fixture(scope="module")
def sqlite(sqlite_site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sqlite_site)
        return Filesystem(Registry().plugin_for("sqlite"))


@pytest.mark.parametrize("check", conformance.CHECKS, ids=str)
def test_conformance(check, sqlite, tmp_path):
    check.run(sqlite, f"{tmp_path}/files.db")


def test_someone_elses_database_is_left_alone(sqlite, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE people (name)")
    before = (tmp_path / "other.db").read_bytes()
    with pytest.raises(OSError, match="another format"):
        sqlite.new_writable_file(f"{tmp_path}/other.db/f").close()
    assert (tmp_path / "other.db").read_bytes() == before
