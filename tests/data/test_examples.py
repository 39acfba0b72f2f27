"""The programs in examples/, as a user starts them."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def torchrun(*arguments):
    """Start two ranks on the CPU. Leaving the block kills whatever is left of them."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [*launcher, *loopback, EXAMPLES / "train_ddp.py", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [parent := psutil.Process(job.pid), *parent.children(True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def test_training_that_is_killed_and_resumed_ends_with_the_same_weights(bucket):
    generator = np.random.default_rng(0)
    for shard, size in enumerate([70, 41, 2]):
        members = {}
        for number in range(size):
            np.save(file := io.BytesIO(), generator.random(8, np.float32))
            members |= {f"{number}.x.npy": file.getvalue(), f"{number}.cls": b"%d" % (number % 10)}
        bucket.put(f"train/{shard}.tar", bucket.tar(members))

    def checkpoint(name):
        return torch.load(io.BytesIO(bucket.emulator.get(bucket.name, name)))

    # Epochs have 8 steps. The third save never ends, so the job is killed in the second epoch.
    bucket.emulator.inject("upload", "stall-always", name="killed.pt", after=2, forever=True)
    shards = bucket.url("train")
    with torchrun(shards, bucket.url("unbroken.pt")) as unbroken:
        with torchrun(shards, bucket.url("killed.pt")) as killed:
            assert "saved step 10\n" in killed.stdout
        assert unbroken.wait() == 0
    assert (checkpoint("killed.pt")["epoch"], checkpoint("killed.pt")["step"]) == (1, 10)
    bucket.emulator.clear_faults()
    with torchrun(shards, bucket.url("killed.pt")) as resumed:
        assert "resumed after step 10" in resumed.stdout.read()
        assert resumed.wait() == 0
    expected, actual = checkpoint("unbroken.pt"), checkpoint("killed.pt")
    assert actual["step"] == expected["step"] == 24
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)


def test_parquet_is_read_and_written_by_a_dask_cluster(bucket):
    table = pd.DataFrame({"shop": np.arange(8000) % 7, "amount": np.arange(8000), "note": "x"})
    for part in range(8):
        bucket.put(f"sales/{part}.parquet", table[part::8].to_parquet(index=False))
    source, target = (f"cistern://{bucket.name}/{name}" for name in ("sales", "totals"))
    command = [sys.executable, EXAMPLES / "dask_parquet.py", source, target, "shop", "amount"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    totals = pd.read_parquet(io.BytesIO(bucket.emulator.get(bucket.name, "totals/part.0.parquet")))
    assert totals["amount"].to_dict() == table.groupby("shop")["amount"].sum().to_dict()
    read_by_workers = [int(count) for count in re.findall(r"read (\d+) bytes", done.stdout)]
    assert len(read_by_workers) == 2 and sum(read_by_workers) > 0
