"""What a plugin must have before the registry takes it."""

import re
from dataclasses import fields
from typing import Any

from filesystem_api._status import PluginError
from filesystem_api._tables import (
    ABI_VERSION,
    FilesystemOps,
    MemoryRegionOps,
    Plugin,
    RandomAccessFileOps,
    WritableFileOps,
)

SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")

# For each table of `Plugin`: its type, its required slots, and the ops that make its handles.
_TABLES: dict[str, tuple[Any, tuple[str, ...], tuple[str, ...]]] = {
    "filesystem": (
        FilesystemOps,
        ("init", "cleanup", "new_random_access_file", "stat", "list"),
        ("init",),
    ),
    "random_access_file": (RandomAccessFileOps, ("cleanup", "read"), ("new_random_access_file",)),
    "writable_file": (
        WritableFileOps,
        ("cleanup", "append", "close", "abort"),
        ("new_writable_file", "new_appendable_file"),
    ),
    "memory_region": (MemoryRegionOps, ("cleanup", "data"), ("new_memory_region",)),
}


def validate(plugin: object, origin: str) -> None:
    """Raise a `PluginError` that names `origin` and the cause, unless `plugin` is usable."""
    if not isinstance(plugin, Plugin):
        raise PluginError(f"{origin}: is a {type(plugin).__name__}, not a filesystem_api.Plugin")
    check_versions(plugin.abi_version, plugin.api_version, origin)
    if fault := _fault_in_names(plugin) or _fault_in_tables(plugin):
        raise PluginError(f"{origin}: {fault}")


def check_versions(abi_version: int, api_version: int, origin: str) -> None:
    """Any API version will do: an older one lacks slots, and a newer one's extras are ignored."""
    if abi_version != ABI_VERSION:
        raise PluginError(
            f"{origin}: was built for ABI version {abi_version}, and this host has {ABI_VERSION}"
        )
    if api_version < 1:
        raise PluginError(f"{origin}: has API version {api_version}, and the first is 1")


def _fault_in_names(plugin: Plugin) -> str | None:
    if not plugin.name:
        return "the plugin has no name"
    if isinstance(plugin.schemes, str) or not plugin.schemes:
        return f"schemes must be a tuple of one or more names, not {plugin.schemes!r}"
    for scheme in plugin.schemes:
        if not isinstance(scheme, str) or (scheme and not SCHEME.fullmatch(scheme)):
            return f"the scheme {scheme!r} must be a lower-case letter, then any of a-z 0-9 + . -"
    return None


def _fault_in_tables(plugin: Plugin) -> str | None:
    for name, (kind, required, makers) in _TABLES.items():
        table = getattr(plugin, name)
        if table is None:
            if name == "filesystem" or any(getattr(plugin.filesystem, op) for op in makers):
                return f"the {name} table is missing"
            continue
        if not isinstance(table, kind):
            return f"the {name} table is a {type(table).__name__}, not a {kind.__name__}"
        for slot in fields(table):
            op = getattr(table, slot.name)
            if op is None and slot.name in required:
                return f"the required op {name}.{slot.name} is missing"
            if op is not None and not callable(op):
                return f"the op {name}.{slot.name} is not callable"
    return None
