"""The cap, and both policies, on the real tier."""

import random
import shutil

import pytest

from cistern_cache import disk

MIB = 1 << 20
SIZE = 106_000


def dataset(tier, name, count):
    data = random.Random(0).randbytes(SIZE)
    tier.emulator.put_many(tier.bucket, {f"{name}/{number}": data for number in range(count)})
    return [f"{tier.bucket}/{name}/{number}" for number in range(count)]


def epoch(fs, paths, chance=None):
    """Return the share of an epoch that did not come over the network."""
    order = chance.sample(paths, len(paths)) if chance else paths
    before = fs.stats()["bytes_received"]
    for start in range(0, len(order), 4):
        fs.cat(order[start : start + 4])
    return 1 - (fs.stats()["bytes_received"] - before) / (len(paths) * SIZE)


def test_lru_evicts_what_was_used_longest_ago(tier):
    fs = tier.fresh(read_cache_disk_size_mb=3.5, read_cache_max_size_mb=0)
    paths = {name: tier.put(name, MIB)[0] for name in "abcd"}
    for name in "abcad":
        fs.cat_file(paths[name])
    tier.traffic()
    fs.cat([paths[name] for name in "acd"])
    assert tier.traffic().bytes_sent == 0
    assert fs.stats()["disk_evicted_bytes"] >= MIB


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("where", ["disk", "ram"])
def test_scan_keeps_its_share_and_takes_a_new_dataset(tier, where, shuffle):
    sizes = {"read_cache_disk_size_mb": 0, "read_cache_max_size_mb": 0}
    sizes["read_cache_disk_size_mb" if where == "disk" else "read_cache_max_size_mb"] = 5
    fs, chance = tier.fresh(read_cache_policy=" Scan", **sizes), shuffle and random.Random(0)
    share = pytest.approx(5 * MIB / (80 * SIZE), abs=0.05)
    old, new = dataset(tier, "old", 80), dataset(tier, "new", 80)
    assert [epoch(fs, old, chance) for _ in range(3)] == [0, share, share]
    assert [epoch(fs, new, chance) for _ in range(5)][3:] == [share, share]


def test_the_index_never_understates_the_disk(tier):
    fs = tier.fresh(read_cache_disk_size_mb=6, read_cache_max_size_mb=0, read_ahead_mb=0)
    chance = random.Random(0)
    objects = [tier.put(str(size), size) for size in (1, 5000, 70_000, MIB, 5 * MIB, 9 * MIB)]
    for _ in range(80):
        path, data = chance.choice(objects)
        start = chance.randrange(len(data))
        end = start + int(2 ** chance.uniform(0, 23))
        assert fs.cat_file(path, start, end) == data[start:end]
        used = tier.status().used_bytes
        assert sum(path.stat().st_blocks * 512 for path in tier.segments()) <= used <= 6 * MIB


def test_a_process_with_no_cap_keeps_to_the_one_last_set(tier):
    tier.fresh(read_cache_disk_size_mb=2.5).cat_file(tier.put("first", MIB)[0])
    tier.fresh().cat([tier.put(name, MIB)[0] for name in "abcd"])
    assert tier.status().max_bytes == 2.5 * MIB
    assert tier.disk_bytes() <= 2.5 * MIB
    disk.clear(tier.ledger())
    assert tier.status().max_bytes == pytest.approx(shutil.disk_usage(tier.root).free / 2, rel=0.2)


def test_eviction_and_clearing_leave_other_files_alone(tier):
    fs = tier.fresh(read_cache_disk_size_mb=2.5)
    fs.cat_file(tier.put("first", MIB)[0])
    beside = tier.segments()[0].parent
    theirs = [tier.directory / "shard.tar", tier.root / "notes", beside / "shard.tar"]
    for path in theirs:
        path.write_text("mine")
    for name in "abcd":
        fs.cat_file(tier.put(name, MIB)[0])
    disk.verify(tier.ledger())
    disk.clear(tier.ledger())
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert tier.segments() == [beside / "shard.tar"]


def test_an_unknown_policy_is_refused(tier):
    with pytest.raises(ValueError, match="read_cache_policy is 'mru', but it takes lru or scan"):
        tier.fresh(read_cache_policy="mru")


def test_a_cap_beyond_any_disk_is_no_limit(tier):
    tier.fresh(read_cache_disk_size_mb=1e30).cat_file(tier.put("a", 100)[0])
    assert len(tier.segments()) == 1
