"""Joining the disk tier to an engine: which folder, and which store."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cisternfs._gcs_options import SCHEMES
from cisternfs._settings import Settings
from filesystem_api import Filesystem, Plugin

if TYPE_CHECKING:
    from cistern_cache.disk import Ledger

_SECRET = re.compile("key|secret|token|passw|credential|auth|cookie|signature", re.IGNORECASE)


def ledger_for(settings: Settings) -> "Ledger":
    """With the tier off, the folder is the one that `local_path` then keeps its copies in."""
    from cistern_cache.disk import DiskSettings, Ledger

    home = os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache"
    directory = settings.read_cache_dir if is_on(settings) else None
    directory = directory or os.path.join(os.path.expanduser(home), "cisternfs")
    cap = settings.read_cache_disk_bytes or None
    return Ledger(DiskSettings(directory, cap, settings.read_cache_policy))


def is_on(settings: Settings) -> bool:
    return settings.read_cache_dir is not None and settings.read_cache_disk_bytes != 0


def with_tier(backend: Filesystem, settings: Settings, store: str) -> Filesystem:
    if not is_on(settings):
        return backend
    from cistern_cache.disk import with_disk_tier

    return with_disk_tier(backend, ledger_for(settings), store)


def store_identity(plugin: Plugin, options: Mapping[str, Any]) -> str:
    """Say where a plugin's paths lead, in the same words whatever the process and credentials."""
    if plugin.schemes[0] in SCHEMES:
        return str(options.get("endpoint_url", ""))
    return ascii(_public(options))


def _public(value: object) -> object:
    if isinstance(value, Mapping):
        names = sorted((name for name in value if not _SECRET.search(str(name))), key=str)
        return [(name, _public(value[name])) for name in names]
    if isinstance(value, list | tuple):
        return [_public(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | bytes | int | float) else type(value).__name__
