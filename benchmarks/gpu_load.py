"""Moving models to and from a GPU: `python -m benchmarks.gpu_load [MODEL ...]`.

Warm, cisternfs loads from its RAM cache and safetensors from a local file in the page cache; the
limit is one copy from pinned memory. Cold loads and saves use the profile `cloud`, beside the same
with tensors on the CPU. The contenders take turns in one process, each starts with no GPU memory
reserved, and every result is compared with the source.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

import cisternfs
from benchmarks import CLOUD, MIB, Store
from benchmarks.server.catalog import BUCKET, Entry, encode_crc32c
from benchmarks.server.control import Server

Tensors = dict[str, torch.Tensor]
_OURS, _PEER = "cisternfs, warm", "safetensors, local file"
_TARGET = 2


class Shape(NamedTuple):
    layers: int
    width: int
    key_width: int
    inner_width: int
    vocabulary: int


MODELS = {
    "135M": Shape(30, 576, 192, 1536, 49152),  # SmolLM2
    "0.5B": Shape(24, 896, 128, 4864, 151936),  # Qwen2.5
    "1B": Shape(16, 2048, 512, 8192, 128256),  # Llama 3.2
    "3B": Shape(28, 3072, 1024, 8192, 128256),  # Llama 3.2
}


def make_model(shape: Shape) -> Tensors:
    """Random bfloat16 weights in the shapes of a real model."""
    layers, width, keys, inner, vocabulary = shape
    layer = [(width,), (width, inner), (inner, width), (inner, width), (width,)]
    layer += [(keys, width), (width, width), (width, width), (keys, width)]
    return {
        f"weights.{number:04}": torch.randn(size, dtype=torch.bfloat16, device="cuda")
        for number, size in enumerate([(vocabulary, width), *layer * layers])
    }


def pinned_copy_rate() -> float:
    source = torch.ones(256 * MIB, dtype=torch.uint8).pin_memory()
    target = source.cuda()
    copy = functools.partial(target.copy_, source, non_blocking=True)
    return source.nbytes / statistics.median(_seconds(copy, id) for _ in range(9))


def _seconds(action: Callable[[], Any], check: Callable[[Any], object]) -> float:
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    check(result)
    return seconds


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


class Bench:
    """One model: on the GPU, in a local file and on the server."""

    def __init__(self, model: Tensors, name: str, entry: Entry, server: Server, repeat: int):
        self.model, self.entry, self.server, self.repeat = model, entry, server, repeat
        self.url = f"gs://{BUCKET}/{name}"
        self.options = {"endpoint_url": server.url, "token": "anon"}

    def load(self, device: str, **settings: Any) -> Tensors:
        options = self.options | settings
        return cisternfs.load_tensors(self.url, device=device, storage_options=options)

    def load_warm(self) -> Tensors:
        # A model is kept if it fits in a quarter of the cache.
        room_mb = 5 * self.entry.size // MIB
        return self.load("cuda", read_cache_max_size_mb=room_mb, stat_cache_max_age=3600)

    def check_loaded(self, tensors: Tensors) -> None:
        same = (torch.equal(tensors[name].cuda(), tensor) for name, tensor in self.model.items())
        _require(tensors.keys() == self.model.keys() and all(same), "Wrong tensors were loaded")

    def warm(self) -> None:
        self.load_warm()
        self.server.take_counters()
        path = self.entry.path
        contenders = {
            _OURS: self.load_warm,
            "cisternfs, local file": lambda: cisternfs.load_tensors(path, device="cuda"),
            _PEER: lambda: safetensors.torch.load_file(path, device="cuda"),
        }
        rates = self._compare(contenders, self.check_loaded)
        _require(not self.server.take_counters()["requests"], "The warm loads were not warm")
        limit, ratio = pinned_copy_rate(), rates[_OURS] / rates[_PEER]
        print(
            f"  warm: {rates[_OURS] / limit:.0%} of a pinned copy's {limit / 1e9:.1f} GB/s, and "
            f"{ratio:.2f}x safetensors ({_TARGET}x is {'met' if ratio >= _TARGET else 'MISSED'})"
        )

    def cold(self) -> None:
        load = functools.partial(self.load, read_cache_max_size_mb=0, stat_cache_max_age=0)
        contenders = {"cold to the GPU": lambda: load("cuda"), "cold to CPU": lambda: load("cpu")}
        self._compare(contenders, self.check_loaded)

    def save(self) -> None:
        url = f"gs://{BUCKET}/written/model.safetensors"
        save = functools.partial(cisternfs.save_tensors, url=url, storage_options=self.options)
        on_cpu = {name: tensor.cpu() for name, tensor in self.model.items()}

        def check(_: None) -> None:
            stored = cisternfs.CisternFileSystem(**self.options).info(url, refresh=True)
            _require(stored["crc32c"] == encode_crc32c(self.entry.crc32c), "Wrong bytes were saved")
            self.server.delete_uploads()

        contenders = {"save from the GPU": lambda: save(self.model)}
        self._compare(contenders | {"save from CPU": lambda: save(on_cpu)}, check)

    def _compare(
        self, contenders: Mapping[str, Callable[[], Any]], check: Callable[[Any], object]
    ) -> dict[str, float]:
        """Print and return each contender's bytes per second. The first turn does not count."""
        turns = [
            [self.entry.size / _seconds(action, check) for action in contenders.values()]
            for _ in range(1 + self.repeat)
        ]
        medians = {}
        for name, rates in zip(contenders, zip(*turns[1:], strict=True), strict=True):
            medians[name] = statistics.median(rates)
            spread = f"{min(rates) / 1e9:.2f}-{max(rates) / 1e9:.2f}"
            print(f"  {name:24} {medians[name] / 1e9:5.2f} GB/s ({spread})")
        return medians


@contextlib.contextmanager
def serving(shape: Shape, repeat: int) -> Iterator[Bench]:
    model = make_model(shape)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        [name] = store.dataset("model", functools.partial(cisternfs.save_tensors, model))
        with contextlib.closing(Server(store.entries)) as server:
            server.shape(CLOUD)
            yield Bench(model, name, store.entries[name], server, repeat)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_load", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--repeat", type=int, default=5, help="runs of each contender")
    parser.add_argument("--warm-only", action="store_true", help="skip cold loads and saves")
    arguments = parser.parse_args()
    if not set(arguments.models) <= set(MODELS) or arguments.repeat < 1:
        parser.error(f"the models are {', '.join(MODELS)}, and --repeat is 1 or more")
    _require(torch.cuda.is_available(), "This benchmark needs a CUDA device")
    versions = f"torch {torch.__version__}, safetensors {safetensors.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}; median and range of {arguments.repeat}")
    for name in arguments.models or ["0.5B", "1B"]:
        with serving(MODELS[name], arguments.repeat) as bench:
            print(f"\n{name}: {bench.entry.size / 1e6:.0f} MB in {len(bench.model)} tensors")
            bench.warm()
            if not arguments.warm_only:
                bench.cold()
                bench.save()


if __name__ == "__main__":
    main()
