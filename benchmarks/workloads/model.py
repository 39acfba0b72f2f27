"""A real model to CPU tensors that the caller can keep."""

import os
from typing import Any

from benchmarks import GIB, WARM_UP, Run, Store, Target, Workload, checks, clients, probe

workload = Workload(
    "gpt2's model.safetensors (548 MB) to torch tensors",
    Store.model,
    targets=[
        Target("MB/s", at_least=2.2, against=["runai"]),
        Target("extra MiB", at_most=128),
    ],
    touch_bytes=2 * GIB,
    show=["seconds", "CPU s/GiB", "requests"],
)


def _load(run: Run, load: Any) -> None:
    size = run.size(run.data)
    with run.timed(size, output_bytes=size):
        tensors = load(run.data)
    checks.same_tensors(run, run.data, tensors)


@workload.contender("cisternfs")
def load_tensors(run: Run) -> None:
    _load(run, clients.tensor_loader(run))


@workload.contender("runai", note="RUNAI_STREAMER_CONCURRENCY=32, owned tensors")
def runai(run: Run) -> None:
    os.environ["RUNAI_STREAMER_CONCURRENCY"] = "32"
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:

        def load(name: str) -> dict[str, Any]:
            # Faster than cloning each tensor out of the streamer's reused buffers.
            streamer.stream_file(run.url(name), owned=True)
            return dict(streamer.get_tensors())

        load(WARM_UP)
        _load(run, load)


@workload.contender("gcsfs", note="cat_file(concurrency=32), then safetensors")
def gcsfs(run: Run) -> None:
    import safetensors.torch

    fs = clients.gcsfs(run)

    def load(name: str) -> dict[str, Any]:
        return safetensors.torch.load(fs.cat_file(run.key(name), concurrency=32))

    load(WARM_UP)
    _load(run, load)


@workload.contender("probe", limit=True, note=probe.NOTE)
def bare(run: Run) -> None:
    size = run.size(run.data)
    with run.timed(size, output_bytes=size):
        out = probe.read_object(run, run.data)
    checks.same_bytes(run, run.data, out)
