"""The suite passes on the POSIX plugin and on the core's defaults, and fails on broken plugins."""

import dataclasses
import itertools
import os
from pathlib import Path

import pytest

from filesystem_api import (
    Capability,
    Code,
    Filesystem,
    FilesystemOps,
    StatusError,
    conformance,
    registry,
)

POSIX = registry.plugin_for("file")
FS = POSIX.filesystem
read = POSIX.random_access_file.read
each_check = pytest.mark.parametrize("check", conformance.CHECKS, ids=str)


def altered(table=None, **changes):
    if table is not None:
        changes = {table: dataclasses.replace(getattr(POSIX, table), **changes)}
    return dataclasses.replace(POSIX, **changes)


def seed(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Filesystem(POSIX).new_writable_file(path) as file:
        file.append(data)


READ_ONLY = altered(
    filesystem=FilesystemOps(FS.init, FS.cleanup, FS.new_random_access_file, FS.stat, FS.list),
    writable_file=None,
    capabilities=Capability.VERSIONS | Capability.REAL_DIRECTORIES,
)


@each_check
def test_posix_plugin(check, posix, tmp_path):
    check.run(posix, str(tmp_path))
    assert os.listdir(tmp_path) == []


@each_check
def test_core_defaults(check, tmp_path):
    plugin = altered(
        filesystem=dataclasses.replace(
            FS,
            recursively_create_dir=None,
            delete_recursively=None,
            rename=None,
            new_memory_region=None,
        ),
        capabilities=READ_ONLY.capabilities,
    )
    check.run(Filesystem(plugin), str(tmp_path))
    assert os.listdir(tmp_path) == []


def test_read_only_plugin_is_checked_on_seeded_files(tmp_path):
    outcomes = {o.name: o for o in conformance.run(Filesystem(READ_ONLY), str(tmp_path), seed)}
    assert [o for o in outcomes.values() if o.result == "failed"] == []
    assert outcomes["pinned_read_never_gives_other_bytes"].result == "passed"
    assert outcomes["file_appears_whole_at_close"].detail == "the plugin has no new_writable_file"


def test_read_only_plugin_passes_nothing_without_a_way_to_seed(tmp_path):
    outcomes = list(conformance.run(Filesystem(READ_ONLY), str(tmp_path)))
    assert {outcome.result for outcome in outcomes} == {"skipped"}
    assert all(outcome.detail for outcome in outcomes)


def _unimplemented(*arguments):
    raise StatusError(Code.UNIMPLEMENTED, "to do")


def _read_giving_count_as_size(path, offset, out, version):
    result = read(path, offset, out, version)
    return result._replace(info=result.info._replace(size=result.length))


def _read_in_one_process(path, offset, out, version):
    if os.getpid() != _read_in_one_process.pid:
        raise StatusError(Code.INTERNAL, "the connection belongs to the parent")
    return read(path, offset, out, version)


def _writer_keeping_views():
    views = []

    def close(writer):
        for view in views:
            writer.append(view)
        views.clear()
        writer.close()

    return altered("writable_file", append=lambda writer, data: views.append(data), close=close)


def _reading(function):
    return altered("random_access_file", read=function)


BROKEN = {
    "read_gives_the_range_and_the_size_of_the_file": [
        _reading(lambda path, offset, out, version: read(path, 0, out, version)),
        _reading(_read_giving_count_as_size),
    ],
    "large_read_is_not_cut_short": [
        _reading(lambda path, offset, out, version: read(path, offset, out[: 1 << 20], version))
    ],
    "pinned_read_never_gives_other_bytes": [
        _reading(lambda path, offset, out, version: read(path, offset, out, None))
    ],
    "forked_child_reads_and_its_parent_carries_on": [_reading(_read_in_one_process)],
    "cancel_ends_the_reads_of_one_handle": [altered("random_access_file", cancel=lambda f: None)],
    "version_changes_with_the_content": [
        altered("filesystem", stat=lambda *a: FS.stat(*a)._replace(version="1"))
    ],
    "checksums_are_crc32c": [altered(capabilities=POSIX.capabilities | Capability.CHECKSUMS)],
    "abort_leaves_everything_as_it_was": [altered("writable_file", abort=lambda w: w.close())],
    "writer_keeps_no_hold_on_the_callers_buffer": [_writer_keeping_views()],
    "exclusive_write_refuses_a_taken_path": [
        altered(
            "filesystem",
            new_writable_file=lambda fs, path, options: fs.new_writable_file(
                path, options._replace(exclusive=False)
            ),
        )
    ],
    "append_creates_then_extends": [
        altered("filesystem", new_appendable_file=FS.new_writable_file)
    ],
    "list_yields_the_children_with_their_sizes": [
        altered("filesystem", list=lambda *a: itertools.islice(FS.list(*a), 2))
    ],
    "list_keeps_to_a_prefix": [
        altered("filesystem", list=lambda fs, path, o: fs.list(path, o._replace(prefix="")))
    ],
    "failed_rename_changes_nothing": [
        altered("filesystem", rename=lambda fs, source, target, _: os.replace(source, target))
    ],
    "rename_moves_a_file": [altered("filesystem", rename=_unimplemented)],
    "atomic_rename_is_not_left_to_the_default": [altered("filesystem", rename=None)],
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_plugin_fails_the_check_for_its_fault(name, tmp_path):
    _read_in_one_process.pid = os.getpid()
    (check,) = (check for check in conformance.CHECKS if check.name == name)
    for plugin in BROKEN[name]:
        with pytest.raises((AssertionError, OSError)):
            check.run(Filesystem(plugin), str(tmp_path))


def test_run_reports_a_failure_with_what_was_expected_and_goes_on(tmp_path):
    (plugin,) = BROKEN["append_creates_then_extends"]
    outcomes = list(conformance.run(Filesystem(plugin), str(tmp_path)))
    failures = {o.name: o.detail for o in outcomes if o.result == "failed"}
    assert len(outcomes) == len(conformance.CHECKS)
    assert "expected b'one', got b''" in failures["append_creates_then_extends"]
    assert all("append" in name for name in failures)
