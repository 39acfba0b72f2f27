"""The same model from a folder of shards and from one file."""

import json
from pathlib import Path

from benchmarks import GIB, Run, Store, Target, Workload, checks, clients

_SHARDS = 8


def prepare(store: Store) -> tuple[str, list[str]]:
    model = store.model()

    def build(folder: Path) -> None:
        from safetensors.numpy import load_file, save_file

        shards: list[dict] = [{} for _ in range(_SHARDS)]
        for name, array in load_file(store.path(model)).items():
            min(shards, key=lambda shard: sum(a.nbytes for a in shard.values()))[name] = array
        weight_map = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{_SHARDS:05}.safetensors"
            save_file(shard, folder / file)
            weight_map |= dict.fromkeys(shard, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return model, store.dataset(f"{Path(model).parent}-in-{_SHARDS}", build)


workload = Workload(
    "gpt2 in 8 shards with an index, and in one file",
    prepare,
    # Level, but for the one round trip that reading the index adds.
    targets=[Target("MB/s", at_least=0.9, against=["one file"])],
    touch_bytes=2 * GIB,
    show=["seconds", "CPU s/GiB", "requests"],
)


def _load(run: Run, name: str) -> None:
    model, _ = run.data
    load = clients.tensor_loader(run)
    with run.timed(run.size(model), output_bytes=run.size(model)):
        tensors = load(name)
    checks.same_tensors(run, model, tensors)


@workload.contender("cisternfs", note="given the folder")
def sharded(run: Run) -> None:
    _load(run, str(Path(run.data[1][0]).parent))


@workload.contender("one file", limit=True, note="cisternfs")
def single(run: Run) -> None:
    _load(run, run.data[0])
