"""The disk tier: one folder that all of a user's processes share. See docs/disk-cache.md.

_plugin    the tier as a wrapper around any plugin
_reads     one read: from disk, from another process's download, or from the store
_segments  the files that hold blocks          _copies  whole files, for `local_path`
_claims    locks that say who is fetching      _folder  where everything is
_ledger    asking for room                     _room    the cap and the policy
_index     SQLite, and recovering from damage  _upkeep  status, verify and clear
_access    what these credentials may read     _entries measuring and deleting files
"""

from cistern_cache.disk._copies import Copy, Member
from cistern_cache.disk._entries import MEMBER_MODE
from cistern_cache.disk._ledger import DiskSettings, Ledger
from cistern_cache.disk._plugin import with_disk_tier
from cistern_cache.disk._segments import space_for
from cistern_cache.disk._upkeep import absent_bytes, clear, status, verify

__all__ = [
    "MEMBER_MODE",
    "Copy",
    "DiskSettings",
    "Ledger",
    "Member",
    "absent_bytes",
    "clear",
    "space_for",
    "status",
    "verify",
    "with_disk_tier",
]
