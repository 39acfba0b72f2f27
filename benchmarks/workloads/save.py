"""A model's tensors saved as one safetensors file."""

from collections.abc import Callable
from typing import Any

from benchmarks import GIB, MIB, Run, Store, Target, Workload, checks, clients

Tensors = dict[str, Any]
_NAME = "written/model.safetensors"

workload = Workload(
    "gpt2's tensors (548 MB) saved as safetensors",
    Store.model,
    targets=[Target("MB/s", at_least=3, against=["gcsfs"])],
    touch_bytes=2 * GIB,
    show=["seconds", "peak MiB", "CPU s/GiB", "requests"],
)


def _save(
    run: Run, save: Callable[[Tensors, str], object], encode: Callable[[Tensors], bytes]
) -> None:
    """`encode` gives the bytes that `save` should have sent, since the server keeps none."""
    import safetensors.torch
    import torch

    tensors = {k: v.clone() for k, v in safetensors.torch.load_file(run.path(run.data)).items()}
    save({"x": torch.ones(1)}, "written/warm-up.safetensors")
    with run.timed(run.size(run.data)):
        save(tensors, _NAME)
    data = encode(tensors)
    del tensors
    checks.same_upload(run, _NAME, data)
    checks.same_tensors(run, run.data, safetensors.torch.load(data))


@workload.contender("cisternfs")
def save_tensors(run: Run) -> None:
    from cisternfs import save_tensors

    def save(tensors: Tensors, name: str) -> None:
        save_tensors(tensors, run.url(name), storage_options=run.storage_options())

    def encode(tensors: Tensors) -> bytes:
        path = run.scratch / "model.safetensors"
        save_tensors(tensors, path)
        return path.read_bytes()

    _save(run, save, encode)


@workload.contender("gcsfs", note="safetensors.torch.save, then pipe_file in 256 MiB chunks")
def gcsfs(run: Run) -> None:
    import safetensors.torch

    fs = clients.gcsfs(run)

    def save(tensors: Tensors, name: str) -> None:
        fs.pipe_file(run.key(name), safetensors.torch.save(tensors), chunksize=256 * MIB)

    _save(run, save, safetensors.torch.save)
