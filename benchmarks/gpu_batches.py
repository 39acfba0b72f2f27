"""Feeding batches to a GPU: `python -m benchmarks.gpu_batches [--step-ms MS ...]`.

A `DataLoader` serves batches of images that are ready in host memory, so that only the way to the
GPU differs. Each step queues matrix products and then reads a result, as a loop that logs its loss
does. The limit is the same step on batches that are on the GPU already. The contenders take turns
in one process, and every batch's sum is compared with the source's.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch.utils.data import DataLoader

from cisternfs.data import DeviceLoader

_DISTINCT, _WARM_UP = 4, 10
_LIMIT = "already on the GPU"


class Batches:
    def __init__(self, size: int, count: int) -> None:
        shape = (size, 3, 224, 224)
        self.images = [torch.randint(256, shape, dtype=torch.uint8) for _ in range(_DISTINCT)]
        self.sums = [int(images.view(torch.int64).sum()) for images in self.images]
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.images[index % _DISTINCT]


def make_step(milliseconds: float) -> Callable[[torch.Tensor], int]:
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def step(images: torch.Tensor, products: int) -> int:
        for _ in range(products):
            matrix @ matrix
        return int(images.view(torch.int64).sum())

    for _ in range(2):
        start = time.perf_counter()
        step(torch.zeros(8, dtype=torch.uint8, device="cuda"), 200)
    products = round(milliseconds / 1e3 / ((time.perf_counter() - start) / 200))
    return lambda images: step(images, products)


def measure(loader: Iterable[torch.Tensor], step: Callable[..., int], source: Batches) -> float:
    """Return the seconds for each batch, once the workers have started."""
    ends = []
    for index, images in enumerate(loader):
        if step(images.to("cuda", non_blocking=True)) != source.sums[index % _DISTINCT]:
            raise SystemExit("A contender returned a wrong batch")
        ends.append(time.perf_counter())
    return (ends[len(source) - 1] - ends[_WARM_UP]) / (len(source) - 1 - _WARM_UP)


def compare(source: Batches, workers: int, step_ms: float, repeat: int) -> None:
    def loader(**options: bool) -> DataLoader:
        return DataLoader(source, batch_size=None, num_workers=workers, **options)

    resident = [images.cuda() for images in source.images]
    contenders: dict[str, Callable[[], Iterable[torch.Tensor]]] = {
        "DeviceLoader": lambda: DeviceLoader(loader(), "cuda"),
        "DataLoader(pin_memory=True)": lambda: loader(pin_memory=True),
        "DataLoader": loader,
        _LIMIT: lambda: (resident[index % _DISTINCT] for index in range(len(source))),
    }
    step, size = make_step(step_ms), source[0].nbytes
    turns = [[measure(make(), step, source) for make in contenders.values()] for _ in range(repeat)]
    print(f"\n{size / 1e6:.0f} MB batches, {workers} workers, a step of {step_ms:g} ms")
    for name, seconds in zip(contenders, zip(*turns, strict=True), strict=True):
        median = statistics.median(seconds)
        spread = f"{min(seconds) * 1e3:.2f}-{max(seconds) * 1e3:.2f}"
        rate = "" if name == _LIMIT else f", {size / median / 1e9:.1f} GB/s"
        print(f"  {name:28} {median * 1e3:6.2f} ms a batch ({spread}){rate}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256, help="images of 150 kB")
    parser.add_argument("--batches", type=int, default=100, help=f"timed, after {_WARM_UP} others")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--step-ms", type=float, nargs="+", default=[0, 10])
    parser.add_argument("--repeat", type=int, default=3, help="runs of each contender")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Median and range of {arguments.repeat} runs")
    source = Batches(arguments.batch_size, _WARM_UP + 1 + arguments.batches)
    for workers in arguments.workers:
        for step_ms in arguments.step_ms:
            compare(source, workers, step_ms, arguments.repeat)


if __name__ == "__main__":
    main()
