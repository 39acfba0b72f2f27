import random

import pytest

KIB = 1 << 10
MIB = 1 << 20
DATA = random.Random(0).randbytes(24 * MIB)


def stream(backend, reader, start, end, step=128 * KIB):
    for offset in range(start, end, step):
        assert reader.read_bytes(offset, offset + step, sequential=True) == DATA[offset:][:step]
        backend.settle()


def fetched(backend):
    return sum(length for _, length in backend.spans())


@pytest.mark.parametrize("capacity", [0, 512 * MIB])
def test_a_sequential_reader_soon_finds_its_bytes_waiting(make_backend, capacity):
    backend = make_backend(max_bytes=capacity)
    backend.put("a", DATA)
    stream(backend, backend.open(), 0, len(DATA), 256 * KIB)
    stats = backend.cache.stats()
    assert stats["reads"] - stats["hits"] <= 3
    assert fetched(backend) == len(DATA)
    assert stats["wasted_read_ahead_bytes"] == stats["ahead_bytes"] == 0


def test_two_cursors_in_one_file_are_each_followed(make_backend):
    backend = make_backend()
    backend.put("a", DATA)
    reader = backend.open()
    for offset in range(0, 4 * MIB, 128 * KIB):
        for origin in (MIB, 15 * MIB):
            stream(backend, reader, origin + offset, origin + offset + 1)
    stats = backend.cache.stats()
    assert stats["reads"] - stats["hits"] <= 8


def test_scattered_reads_and_pairs_of_neighbours_start_no_read_ahead(make_backend):
    backend = make_backend()
    backend.put("a", DATA)
    reader = backend.open()
    for offset in random.Random(1).sample(range(MIB, len(DATA), MIB), 20):
        stream(backend, reader, offset, offset + 256 * KIB)
    assert backend.cache.stats()["read_ahead_bytes"] == 0


def test_a_budget_of_zero_turns_read_ahead_off(make_backend):
    backend = make_backend(read_ahead_bytes=0)
    backend.put("a", DATA)
    stream(backend, backend.open(), 0, 2 * MIB)
    assert fetched(backend) == 2 * MIB


def test_open_files_share_one_budget_and_an_idle_one_gives_way(make_backend):
    backend = make_backend(max_bytes=0, read_ahead_bytes=8 * MIB)
    for path in map(str, range(6)):
        backend.put(path, DATA)
        stream(backend, backend.open(path), 0, MIB)
        assert backend.cache.stats()["ahead_bytes"] <= 7 * MIB
    backend.now += 60
    backend.put("last", DATA)
    backend.spans()
    stream(backend, backend.open("last"), 0, 4 * MIB)
    assert fetched(backend) > 9 * MIB
    assert backend.cache.stats()["wasted_read_ahead_bytes"] > 0


def test_a_failed_read_ahead_is_fetched_again_when_it_is_needed(make_backend):
    backend = make_backend()
    backend.put("a", DATA[: 4 * MIB])
    reader, failures = backend.open(), []

    def fail_once(path, offset, file):
        if offset >= 2 * MIB and not failures:
            failures.append(offset)
            raise OSError("lost")

    backend.before_read = fail_once
    stream(backend, reader, 0, 4 * MIB)
    assert failures


@pytest.mark.parametrize("block", [0, 16])
def test_tiny_reads_in_a_row_share_requests_even_without_real_blocks(make_backend, block):
    backend = make_backend(block_bytes=block)
    backend.put("a", DATA[:MIB])
    stream(backend, backend.pinned(), 0, 800, 16)
    assert len(backend.spans()) <= 5
