"""Ctrl-C, dropped files, garbage collection and exit."""

import signal
import time

import numpy as np
import safetensors.numpy

WAITS = {
    "a whole object": ("download", "fs.cat_file(STALLS)"),
    "many objects": ("download", "fs.cat([STALLS, PATH])"),
    "a stream": ("download", "fs.open(STALLS).read(100_000)"),
    "a buffer": ("download", "fs.read_into(STALLS, bytearray(len(DATA)))"),
    "a download": ("download", "fs.get_file(STALLS, sys.argv[0] + '.out')"),
    "a local path": ("download", "cisternfs.local_path(f'gs://{STALLS}').__enter__()"),
    "a model": ("download", "cisternfs.load_tensors(f'gs://{BUCKET}/model', framework='numpy')"),
    "metadata": ("stat", "fs.info(STALLS, refresh=True)"),
    "access to cached bytes": ("stat", "fs.invalidate_cache(), fs.cat_file(PATH)"),
    "a listing": ("list", "fs.find(BUCKET)"),
    "an upload": ("upload", "fs.pipe_file(f'{BUCKET}/new', b'new')"),
}
INTERRUPTIBLE = """
signal.signal(signal.SIGINT, signal.default_int_handler)
fs, STALLS = cisternfs.CisternFileSystem(), f"{BUCKET}/stalls"
assert fs.cat_file(PATH) == DATA
print("ready", flush=True)
for line in sys.stdin:
    try:
        print("begun", flush=True)
        eval(compile(line, "", "eval"))  # Interrupting a plain string sets the exit status.
        print("finished", flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


def begin(process, code):
    print(code, file=process.stdin, flush=True)
    assert process.stdout.readline() == "begun\n"


def await_request(emulator, operation):
    while not any(entry.operation == operation and entry.fault for entry in emulator.log()):
        time.sleep(0.01)


def test_ctrl_c_ends_any_wait_for_the_server_and_the_process_can_go_on(programs):
    emulator, process = programs.emulator, programs.start(INTERRUPTIBLE)
    emulator.put(programs.bucket, "model", safetensors.numpy.save({"a": np.ones(9)}))
    assert process.stdout.readline() == "ready\n"
    for name, (operation, code) in WAITS.items():
        for fault in ["stall-always", "return-503"][: 1 + (name in ("a stream", "metadata"))]:
            emulator.reset_counters()
            emulator.inject(operation, fault, forever=True)
            begin(process, code)
            await_request(emulator, operation)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n", (name, fault)
            emulator.clear_faults()
    for name, (_, code) in WAITS.items():
        begin(process, code)
        assert process.stdout.readline() == "finished\n", name
    programs.finish(process)


def test_ctrl_c_ends_a_wait_for_another_process(programs):
    holder, waiter = programs.start(INTERRUPTIBLE), programs.start(INTERRUPTIBLE)
    assert holder.stdout.readline() == waiter.stdout.readline() == "ready\n"
    programs.emulator.inject("download", "stall-always", forever=True)
    begin(holder, WAITS["a local path"][1])
    await_request(programs.emulator, "download")
    holder.send_signal(signal.SIGSTOP)
    programs.emulator.clear_faults()
    for name in ("a local path", "a whole object"):
        begin(waiter, WAITS[name][1])
        time.sleep(0.3)
        waiter.send_signal(signal.SIGINT)
        assert waiter.stdout.readline() == "interrupted\n", name
    programs.finish(waiter)


def test_files_dropped_unclosed_leak_nothing(programs):
    programs.run(
        """
        import psutil, weakref

        gc.disable()
        options = dict(max_connections=2, read_cache_max_size_mb=1, read_ahead_mb=2)
        fs, process = cisternfs.CisternFileSystem(**options), psutil.Process()

        def drop(count):
            for number in range(count):
                file = fs.open(PATH)
                file.seek(start := number * 70_001 % len(DATA))
                assert file.read(70_000) + file.read(70_000) == DATA[start : start + 140_000]
                dropped = weakref.ref(file)
                del file
                assert dropped() is None
            gc.collect()
            return process.num_fds(), process.num_threads(), len(gc.get_objects())

        before, after = drop(50), drop(500)
        assert all(late < early + most for early, late, most in zip(before, after, (12, 6, 400)))
        assert fs.stats()["cached_bytes"] + fs.stats()["ahead_bytes"] <= 3 << 20
        """
    )


def test_a_buffer_can_be_resized_as_soon_as_its_read_returns(programs):
    programs.emulator.inject(
        "download", "return-broken-stream", "overwrite-object", probability=0.3
    )
    programs.run(
        """
        gc.disable()
        sys.setswitchinterval(1e-5)
        fs = cisternfs.CisternFileSystem(read_cache_max_size_mb=0.2, read_cache_disk_size_mb=0.5)
        chance = random.Random(0)
        for number in range(60):
            buffer = bytearray(int(2 ** chance.uniform(12, 20)))
            try:
                fs.read_into(PATH, buffer, chance.randrange(2 << 20))
            except cisternfs.ObjectChangedError:
                continue
            buffer.clear()
        """
    )


def test_garbage_collection_at_any_allocation_cannot_deadlock(programs):
    programs.run(
        """
        import warnings
        from cisternfs import CisternFileSystem, local_path
        from cisternfs.tensors import iter_tensors, save_tensors
        import numpy as np

        warnings.simplefilter("ignore", ResourceWarning)
        fs = CisternFileSystem(read_cache_max_size_mb=0.5, read_cache_disk_size_mb=4)
        model = f"gs://{BUCKET}/model.safetensors"
        save_tensors({str(n): np.ones(9999) for n in range(8)}, model)

        def litter(name):
            reader, writer = fs.open(PATH), fs.open(f"{BUCKET}/out/{name}", "wb")
            reader.read(70_000), reader.read(70_000), writer.write(b"published")
            tensors, copy = iter_tensors(model, framework="numpy"), local_path(model)
            next(tensors), copy.__enter__()
            engine = CisternFileSystem(skip_instance_cache=True, stat_cache_max_age=name + 1)
            engine.prefetch(PATH, [(0, 9)])
            cycle = [reader, writer, tensors, copy, engine]
            cycle.append(cycle)

        def read(chance):
            while not done.is_set():
                start = chance.randrange(len(DATA))
                assert fs.cat_file(PATH, start, start + 9999) == DATA[start : start + 9999]

        litter(0)
        gc.collect()
        gc.freeze()  # So that a full collection is cheap.
        gc.set_threshold(7, 1, 1)
        done = threading.Event()
        thread = in_background(read, random.Random(0))
        for name in range(1, 20):
            litter(name)
        done.set()
        thread.join()
        gc.collect()
        """
    )
    assert sum(name.startswith("out/") for name in programs.emulator.names(programs.bucket)) == 20


def test_exit_waits_for_no_download_and_no_other_process(programs):
    """Everything in flight is stalled for good, so any exit at all is a prompt one."""
    programs.emulator.inject("download", "stall-always", name="stalls", forever=True)
    source = """
        import atexit

        fs, STALLS = cisternfs.CisternFileSystem(), f"{BUCKET}/stalls"
        file = fs.open(PATH)
        file.read(70_000), file.read(70_000)
        fs.prefetch(STALLS)
        in_background(fs.cat_file, STALLS)
        in_background(lambda: cisternfs.local_path(f"gs://{STALLS}").__enter__())
        atexit.register(lambda: print(fs.cat_file(PATH) == DATA))
        print("ready", flush=True)
        sys.stdin.read()
        """
    processes = [programs.start(source) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    await_request(programs.emulator, "download")
    for process in processes:
        assert process.communicate(timeout=25) == ("True\n", "")
        assert process.returncode == 0
