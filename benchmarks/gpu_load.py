"""Loading a model to a GPU: `python -m benchmarks.gpu_load [--size-mb N ...]`.

cisternfs loads from its RAM cache, warmed from the emulator, and safetensors from a local file in
the page cache. The limit is one copy from pinned memory. The contenders take turns in one process,
each starts with no GPU memory reserved, and every result is compared with the source.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import cisternfs
from gcs_emulator import Emulator

Tensors = dict[str, torch.Tensor]
_OURS, _PEER, _LIMIT = "cisternfs, warm", "safetensors, local file", "pinned copy"
_TARGET = 2


def make_model(size_mb: int) -> Tensors:
    """Random bfloat16 weights in the layer shapes of a 1B Llama."""
    shapes = [(2048,), (2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (2048,)]
    shapes += [(8192, 2048), (8192, 2048), (2048, 8192)]
    model: Tensors = {}
    while sum(tensor.nbytes for tensor in model.values()) < size_mb << 20:
        shape = shapes[len(model) % len(shapes)]
        model[f"weights.{len(model):04}"] = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    return model


def measure(load: Callable[[], Tensors], model: Tensors) -> float:
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    start = time.perf_counter()
    tensors = load()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if tensors.keys() != model.keys() or not all(torch.equal(tensors[k], model[k]) for k in model):
        raise SystemExit("A contender returned wrong tensors")
    return seconds


def pinned_copy_rate() -> float:
    source = torch.ones(256 << 20, dtype=torch.uint8).pin_memory()
    target = source.cuda()
    rates = []
    for _ in range(9):
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        rates.append(source.nbytes / (time.perf_counter() - start))
    return statistics.median(rates)


def compare(emulator: Emulator, path: Path, size_mb: int, repeat: int) -> None:
    model = make_model(size_mb)
    cisternfs.save_tensors(model, path)
    emulator.put("models", path.name, path.read_bytes())
    url = f"gs://models/{path.name}"
    # A model is kept if it fits in a quarter of the cache.
    options = {"endpoint_url": emulator.url, "token": "anon", "stat_cache_max_age": 3600}
    options["read_cache_max_size_mb"] = 5 * size_mb + 512
    contenders: dict[str, Callable[[], Tensors]] = {
        _OURS: lambda: cisternfs.load_tensors(url, device="cuda", storage_options=options),
        "cisternfs, local file": lambda: cisternfs.load_tensors(path, device="cuda"),
        _PEER: lambda: safetensors.torch.load_file(path, device="cuda"),
    }
    for load in contenders.values():
        measure(load, model)
    emulator.reset_counters()
    turns = [[measure(load, model) for load in contenders.values()] for _ in range(repeat)]
    if emulator.counters().requests:
        raise SystemExit("The warm loads were not warm")

    size, limit = path.stat().st_size, pinned_copy_rate()
    print(f"\n{size / 1e6:.0f} MB in {len(model)} tensors; median and range of {repeat} runs")
    rates = {}
    for name, seconds in zip(contenders, zip(*turns, strict=True), strict=True):
        rates[name] = rate = size / statistics.median(seconds)
        spread = f"{size / max(seconds) / 1e9:.1f}-{size / min(seconds) / 1e9:.1f}"
        print(f"  {name:24} {rate / 1e9:5.1f} GB/s ({spread}), {rate / limit:.0%} of the limit")
    print(f"  {_LIMIT:24} {limit / 1e9:5.1f} GB/s")
    ratio = rates[_OURS] / rates[_PEER]
    print(
        f"  warm: {ratio:.2f}x safetensors; {_TARGET}x is {'met' if ratio >= _TARGET else 'MISSED'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, nargs="+", default=[512, 2048], help="model sizes")
    parser.add_argument("--repeat", type=int, default=5, help="runs of each contender")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device")
    versions = f"torch {torch.__version__}, safetensors {safetensors.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    with Emulator() as emulator, tempfile.TemporaryDirectory() as folder:
        emulator.configure(md5=False)
        emulator.create_bucket("models")
        for size_mb in arguments.size_mb:
            compare(emulator, Path(folder, f"{size_mb}.safetensors"), size_mb, arguments.repeat)


if __name__ == "__main__":
    main()
