"""Forks, loader workers and pickles, through the whole stack."""

import pytest


def test_loader_workers_need_no_hook_however_they_start(programs, monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_DISK_SIZE_MB", "1")  # So that workers use the network too.
    programs.run(
        """
        import multiprocessing, warnings

        STEP = 100_000

        class Pieces:
            def __init__(self, fs, file):
                self.fs, self.file, self.position = fs, file, file.tell()

            def __len__(self):
                return 24

            def __getitem__(self, index):
                self.file.seek(self.position + index * STEP)
                return self.file.read(STEP), self.fs.cat_file(f"{BUCKET}/stalls", index, STEP)

        if __name__ == "__main__":
            from torch.utils.data import DataLoader

            warnings.filterwarnings("ignore", "This DataLoader will create")
            multiprocessing.set_forkserver_preload(["torch"])
            fs = cisternfs.CisternFileSystem(read_cache_max_size_mb=1)
            file = fs.open(PATH)
            for method in ("fork", "spawn", "forkserver"):
                start = file.tell() + STEP
                assert file.read(STEP) == DATA[start - STEP : start]
                loader = DataLoader(
                    Pieces(fs, file),
                    batch_size=None,
                    num_workers=2,
                    multiprocessing_context=method,
                    persistent_workers=method != "fork",  # Or each epoch imports torch again.
                    timeout=120,
                )
                expected = [[DATA[start + n * STEP :][:STEP], DATA[n:STEP]] for n in range(24)]
                for epoch in range(2):
                    assert [list(each) for each in loader] == expected, (method, epoch)
                del loader
            assert file.read() == DATA[3 * STEP :]
        """
    )


@pytest.mark.parametrize(("programs", "count"), [("tls", 100), ("http", 15)], indirect=["programs"])
def test_children_forked_amid_prefetch_and_eviction_all_finish(programs, count):
    """Two threads fork, `count` times each."""
    programs.run(
        f"""
        fs = cisternfs.CisternFileSystem(read_cache_max_size_mb=0.5, read_cache_disk_size_mb=0.5)
        shared, done = fs.open(PATH), threading.Event()

        def read(chance):
            path, start = chance.choice([PATH, f"{{BUCKET}}/stalls"]), chance.randrange(len(DATA))
            assert fs.cat_file(path, start, start + 65536) == DATA[start : start + 65536]

        def prefetch(chance):
            start = chance.randrange(len(DATA))
            fs.prefetch(PATH, [(start, start + 200_000)])
            time.sleep(0.003)

        def shake_hands(chance):
            options = dict(read_cache_disk_size_mb=0, stat_cache_max_age=chance.random())
            cisternfs.CisternFileSystem(skip_instance_cache=True, **options).info(PATH)
            time.sleep(0.01)

        def repeat(work):
            chance = random.Random(work.__name__)
            while not done.is_set():
                work(chance)

        def in_the_child():
            read(random.Random(os.getpid()))
            assert shared.read(10) == DATA[:10]

        def fork_many():
            for number in range({count}):
                in_child(in_the_child)
                time.sleep(number % 10 / 2000)

        busy = [in_background(repeat, work) for work in (read, prefetch, shake_hands)]
        while not fs.stats()["disk_evicted_bytes"]:  # So that the forks meet a full cache.
            time.sleep(0.01)
        other = in_background(fork_many)
        fork_many()
        other.join()
        in_child(in_the_child, leave=sys.exit)
        done.set()
        for thread in busy:
            thread.join()
        assert shared.read() == DATA
        """
    )


def test_a_fork_may_come_during_the_very_first_request(programs):
    """That is when modules are imported and libcurl is tried out, on another thread."""
    programs.run(
        """
        from cisternfs import CisternFileSystem

        def first_use(pause):
            def read():
                assert CisternFileSystem().cat_file(PATH, 5, 50) == DATA[5:50]

            thread = in_background(read)
            time.sleep(pause)
            in_child(read)
            thread.join()

        for step in range(10):
            in_child(lambda: first_use(0.001 * 1.7**step))
        """
    )


def test_a_child_neither_waits_for_its_parents_download_nor_spoils_it(programs, monkeypatch):
    monkeypatch.delenv("GCS_READ_CACHE_DIR")  # There, sharing the download is the very point.
    programs.emulator.inject("download", "stall-always")
    programs.run(
        """
        fs = cisternfs.CisternFileSystem()

        def read():
            assert fs.cat_file(PATH) == DATA

        thread = in_background(read)
        time.sleep(0.3)
        in_child(read)
        thread.join()
        """
    )


def test_what_is_pickled_works_in_a_spawned_process_and_holds_nothing_fetched(programs):
    programs.emulator.require_token("fetched-token")
    programs.emulator.create_bucket("versions", versioning=True)
    programs.emulator.put("versions", "a", b"old bytes")
    programs.run(
        """
        import multiprocessing
        import google.auth.credentials
        from cisternfs.data import ArrayDataset

        class Renewed(google.auth.credentials.Credentials):
            def refresh(self, request):
                self.token = "-".join(["fetched", "token"])

            def __reduce__(self):  # The caller's own object is pickled as it chooses.
                return Renewed, ()

        def use(pickled):
            fs, file, dataset, errors = pickle.loads(pickled)
            assert fs.cat_file(PATH) == DATA
            assert (file.tell(), file.read()) == (4, b"bytes")
            assert dataset[3].tobytes() == DATA[300:400]
            return errors

        def caught(work, *arguments):
            try:
                work(*arguments)
            except OSError as error:
                return error

        if __name__ == "__main__":
            options = {"token": Renewed()}
            fs = cisternfs.CisternFileSystem(**options)
            fs.ls(BUCKET), fs.cat_file(PATH)
            file = fs.open("versions/a")
            file.read(4)
            fs.pipe_file("versions/a", b"new content")
            dataset = ArrayDataset(f"gs://{PATH}", dtype="u1", window=100, storage_options=options)
            dataset[0]
            gone = fs.open(f"{BUCKET}/stalls")
            gone.read(1)
            fs.rm_file(gone.path)
            errors = [
                caught(fs.cat_file, f"{BUCKET}/missing"),
                caught(cisternfs.CisternFileSystem(token="anon").cat_file, PATH),
                caught(gone.read),
                cisternfs.DataLossError(5, "damaged", "gs://a/b"),
            ]
            assert list(map(type, errors[:3])) == [
                FileNotFoundError, PermissionError, cisternfs.ObjectChangedError
            ]
            pickled = pickle.dumps([fs, file, dataset, errors])
            assert len(pickled) < 5000
            assert b"fetched-token" not in pickled
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                returned = pool.apply(use, [pickled])
            describe = lambda error: (type(error), str(error), error.errno, vars(error))
            assert list(map(describe, returned)) == list(map(describe, errors))
        """
    )
