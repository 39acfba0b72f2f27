import dataclasses
import importlib.metadata
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from filesystem_api import (
    PluginError,
    Registry,
    UnknownSchemeError,
    _registry,
    registry,
    split_url,
)

POSIX = registry.plugin_for("file")
PLUGIN_SOURCE = """
import dataclasses, filesystem_api
plugin = dataclasses.replace(filesystem_api.registry.plugin_for(""), schemes=("one", "two"))
"""


def variant(*schemes, **changes):
    return dataclasses.replace(POSIX, **{"schemes": schemes or ("new",), **changes})


def without(table, *slots):
    return variant(**{table: dataclasses.replace(getattr(POSIX, table), **dict.fromkeys(slots))})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a one-module package that declares these schemes."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def add(name, schemes, source=PLUGIN_SOURCE):
        (info := tmp_path / f"{name}-1.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        lines = "".join(f"{scheme} = {name}:plugin\n" for scheme in schemes)
        (info / "entry_points.txt").write_text(f"[cisternfs.plugins]\n{lines}")
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        names.append(name)

    yield add
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("GS://b/A//../x\n", ("gs", "b/A//../x\n")),
        ("a+b.c-1://", ("a+b.c-1", "")),
        ("file:///tmp/x", ("file", "/tmp/x")),
        ("/tmp/gs://x", ("", "/tmp/gs://x")),
        ("c:/x", ("", "c:/x")),
    ],
)
def test_split_url_lowers_the_scheme_and_leaves_the_rest(url, parts):
    assert split_url(url) == parts


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (variant(abi_version=0), "ABI version 0"),
        (variant(api_version=0), "API version 0"),
        (variant(name=""), "no name"),
        (variant(schemes="new"), "must be a tuple"),
        (variant("new", "Upper"), "'Upper' must be a lower-case"),
        (variant("new", "gcs"), "'gcs' is taken"),
        (variant("new", ""), "'' is taken"),
        (variant(filesystem=None), "filesystem table is missing"),
        (variant(writable_file=None), "writable_file table is missing"),
        (variant(memory_region=POSIX.filesystem), "not a MemoryRegionOps"),
        (without("filesystem", "stat"), "filesystem.stat is missing"),
        (without("writable_file", "abort"), "writable_file.abort is missing"),
        (POSIX.filesystem, "not a filesystem_api.Plugin"),
    ],
)
def test_refusal_names_origin_and_cause_and_registers_no_scheme(plugin, cause):
    fresh = Registry()
    with pytest.raises(PluginError, match=f"^here: .*{cause}"):
        fresh.register(plugin, "here")
    assert fresh.find("new") is None


def test_scheme_is_kept_until_it_is_unregistered():
    fresh, first, second = Registry(), variant("a", api_version=7), variant("b", "a")
    fresh.register(first, "the first")
    fresh.register(first)
    with pytest.raises(PluginError, match=r"'a' is taken \(the first\)"):
        fresh.register(second)
    assert (fresh.find("A"), fresh.find("b")) == (first, None)
    fresh.unregister(first)
    fresh.register(second)
    assert fresh.find("a") is second


def test_unknown_scheme_lists_the_known_ones():
    with pytest.raises(UnknownSchemeError, match=r"nope://.*file, gcs, gs"):
        Registry().plugin_for("nope")


def test_own_plugins_are_found_without_scanning_every_package(monkeypatch):
    monkeypatch.delattr(importlib.metadata, "entry_points")
    fresh = Registry()
    assert fresh.plugin_for("gcs") is fresh.plugin_for("gs")
    assert fresh.plugin_for("") is POSIX


def test_entry_point_is_imported_only_when_its_scheme_is_used(install):
    install("lazy_plugin", ["one"])
    fresh = Registry()
    assert ("one" in fresh.schemes(), fresh.find("other")) == (True, None)
    assert "lazy_plugin" not in sys.modules
    assert fresh.plugin_for("one") is fresh.plugin_for("two")


def test_broken_entry_point_spares_others_and_is_tried_again(install):
    install("broken_plugin", ["one"], "import absent_dependency")
    fresh = Registry()
    with pytest.raises(PluginError, match=r"broken_plugin:plugin: .*absent_dependency"):
        fresh.find("one")
    found, refusals = fresh.survey()
    assert ({entry.plugin.schemes[-1] for entry in found}, len(refusals)) == ({"file", "gcs"}, 1)
    install("broken_plugin", ["one"])
    assert fresh.plugin_for("one").schemes == ("one", "two")


def test_entry_point_must_serve_its_scheme_and_have_no_rival(install):
    install("first_plugin", ["one", "three", "gs"])
    install("second_plugin", ["one"])
    fresh = Registry()
    with pytest.raises(PluginError, match=r"one:// is claimed by .*_plugin.* and .*_plugin"):
        fresh.find("one")
    with pytest.raises(PluginError, match="declared for three://"):
        fresh.find("three")
    assert fresh.plugin_for("gs").schemes == ("gs", "gcs")


def test_threads_that_race_to_discover_get_one_plugin(install):
    install("raced_plugin", ["one", "two"])
    fresh = Registry()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(map(id, pool.map(fresh.plugin_for, ["one", "two"] * 8)))) == 1


def test_child_forked_during_a_registration_can_register():
    held, release = threading.Event(), threading.Event()

    def hold():
        with _registry._lock:
            held.set()
            release.wait()

    threading.Thread(target=hold).start()
    held.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            Registry().register(variant())
            os._exit(0)
        finally:
            os._exit(1)
    release.set()
    assert os.waitpid(child, 0)[1] == 0
