import os
import subprocess
import sys

import pytest

from filesystem_api import Filesystem, ListOptions, ObjectChangedError, Registry, conformance

UNDER_SANITIZER = """
import ctypes, gc, os, sys
from filesystem_api import *
from filesystem_api import conformance

library, root = sys.argv[1:]
fs = Filesystem(Registry().load_library(library), {"root": root})
results = [outcome.result for outcome in conformance.run(fs, "")]
print(results.count("passed"), results.count("failed"))

os.makedirs(root + "/a/b/c")
next(fs.list("a", ListOptions(recursive=True)))
fs.new_writable_file("dropped").append(b"x")
for path in ("../up", *("x/" * (length // 2) for length in range(3990, 4110, 2))):
    for op in (fs.stat, fs.new_writable_file, fs.new_memory_region, fs.new_random_access_file):
        try:
            op(path)
        except OSError:
            pass
del fs, op
gc.collect()
sys.stdout.flush()
"""


@pytest.fixture
def mount(mount_library, tmp_path):
    return Filesystem(Registry().load_library(mount_library), {"root": tmp_path})


@pytest.mark.parametrize("check", conformance.CHECKS, ids=str)
def test_conformance(check, mount, tmp_path):
    check.run(mount, "")
    assert os.listdir(tmp_path) == []


def test_deleting_a_tree_never_goes_through_a_link(mount, tmp_path):
    for name in ("tree", "precious"):
        (tmp_path / name).mkdir()
    (tmp_path / "precious/f").write_bytes(b"x")
    for link in ("tree/link", "link"):
        (tmp_path / link).symlink_to(tmp_path / "precious")
    mount.delete_recursively("tree")
    mount.delete_recursively("link")
    paths = sorted(entry.path for entry in mount.list("", ListOptions(recursive=True)))
    assert paths == ["precious", "precious/f"]


def test_one_handle_reads_whichever_version_it_is_pinned_to(mount, tmp_path):
    out = memoryview(bytearray(3))
    with mount.new_random_access_file("f") as file:
        for data in (b"old", b"new"):
            with mount.new_writable_file("f") as writer:
                writer.append(data)
            version = mount.stat("f").version
            lengths = [file.read(offset, out, version).length for offset in (1, 1, 0)]
            assert (lengths, bytes(out)) == ([2, 2, 3], data)
        (tmp_path / "f").write_bytes(b"in place")
        with pytest.raises(ObjectChangedError):
            file.read(0, out, version)


def test_forked_child_counts_from_zero(mount_library, tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    program = """
import os, sys
from filesystem_api import Filesystem, Registry
fs = Filesystem(Registry().load_library(sys.argv[1]), {"root": sys.argv[2]})
read = lambda size: fs.new_random_access_file("f").read(0, memoryview(bytearray(size)))
read(3)
if os.fork() == 0:
    print(*fs.counters().values())
    read(2)
else:
    os.wait()
print(*fs.counters().values())
"""
    command = [sys.executable, "-c", program, mount_library, tmp_path]
    assert subprocess.check_output(command, text=True).splitlines() == ["0 0", "1 2", "1 3"]


def test_bad_option_and_path_are_refused(mount):
    with pytest.raises(OSError, match="the only option is root"):
        Filesystem(mount.plugin, {"rot": "/"})
    with pytest.raises(OSError, match="cannot go up"):
        mount.stat("a/../../b")


def test_region_outlives_its_handle_while_a_view_is_kept(mount, tmp_path):
    (tmp_path / "f").write_bytes(b"abcdef")
    with mount.new_memory_region("f") as region:
        view = region.data[2:]
    assert bytes(view) == b"cdef"


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer with LD_PRELOAD")
def test_clean_under_address_sanitizer(cc, mount_sources, tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("this compiler has no shared AddressSanitizer runtime")
    flags = ["-shared", "-fPIC", "-g", "-fsanitize=address"]
    library = cc(tmp_path / "libmount_plugin.so", *flags, *mount_sources)
    (tmp_path / "root").mkdir()
    # Python leaks at exit by design. With stacks two frames deep, a leak names only the function
    # that called malloc, so the plugin's can be told from the interpreter's.
    options = "malloc_context_size=2:exitcode=0"
    process = subprocess.run(
        [sys.executable, "-c", UNDER_SANITIZER, library, tmp_path / "root"],
        env={**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": options},
        capture_output=True,
        text=True,
    )
    assert "ERROR: AddressSanitizer" not in process.stderr, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    for allocator in ("c_plugin", "opendir"):
        assert allocator not in process.stderr, process.stderr
    passed, failed = map(int, process.stdout.split())
    assert (passed > 40, failed, process.returncode) == (True, 0, 0)
