import itertools
import os
import random
from pathlib import Path

import pytest

from cistern_cache import disk
from cisternfs import CisternFileSystem

_serial = itertools.count()


class Tier:
    """A cache folder and a bucket."""

    def __init__(self, emulator, bucket, directory):
        self.emulator = emulator
        self.bucket = bucket
        self.directory = directory
        self.root = directory / f"cisternfs-v1-{os.getuid()}"

    def options(self, **options):
        """Options for an engine of its own: like a new process, it remembers nothing."""
        unique = {"stat_cache_max_entries": 10_000 + next(_serial)}
        return {"read_cache_dir": str(self.directory), **unique, **options}

    def fresh(self, **options):
        return CisternFileSystem(skip_instance_cache=True, **self.options(**options))

    def put(self, name, size, seed=0):
        data = random.Random(f"{name}{seed}").randbytes(size)
        self.emulator.put(self.bucket, name, data)
        return f"{self.bucket}/{name}", data

    def traffic(self):
        """The server's counters since the last call."""
        counters = self.emulator.counters()
        self.emulator.reset_counters()
        return counters

    def segments(self):
        return sorted(self.root.glob("blocks/*/*"))

    def ledger(self):
        return disk.Ledger(disk.DiskSettings(str(self.directory)))

    def status(self):
        return disk.status(self.ledger())

    def disk_bytes(self):
        files = [path for path in Path(self.root).rglob("*") if path.is_file()]
        return sum(path.stat().st_blocks * 512 for path in files)


@pytest.fixture
def tier(gcs_emulator, gcs_bucket, tmp_path):
    gcs_emulator.configure(md5=False)
    return Tier(gcs_emulator, gcs_bucket, tmp_path / "cache ?#%")
