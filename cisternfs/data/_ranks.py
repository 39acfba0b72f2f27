"""Finding out which rank and which loader worker this is, without importing torch."""

import inspect
import operator
import os
import sys
from typing import Any


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but it takes a whole number") from None
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}, but it must be at least {least}")
    return number


class Ranks:
    """The rank and world size given; else `torch.distributed`'s; else torchrun's variables."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if rank is None and world_size == 1:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        self._follows_group = rank is None
        if rank is None:
            rank, world_size = _from_group() or _from_environment()
        self.rank = whole_number("rank", rank)
        self.world_size = whole_number("world_size", world_size, 1)
        if self.rank >= self.world_size:
            raise ValueError(f"rank is {rank}, but it must be less than world_size, {world_size}")

    def refresh(self) -> None:
        """Follow a process group that has been made since, and refuse to be split again."""
        if self._follows_group and (found := _from_group()):
            self.rank, self.world_size = found
        if self.world_size > 1 and _is_called_by_accelerate():
            raise ValueError(
                f"this data is already split among {self.world_size} ranks, and Accelerate (which "
                "Trainer uses) would split it again. Either pass world_size=1 and let Accelerate "
                "split it, or keep its DataLoader out of accelerator.prepare()"
            )


def worker_info() -> Any:
    """Return torch's record of this loader worker, or `None` outside one."""
    module = sys.modules.get("torch.utils.data")
    return module.get_worker_info() if module else None


def group_store() -> Any:
    """Return the key-value store of the default process group, if there is one."""
    if _from_group() is None:
        return None
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def _from_group() -> tuple[int, int] | None:
    module = sys.modules.get("torch.distributed")
    if module is None or not (module.is_available() and module.is_initialized()):
        return None
    return module.get_rank(), module.get_world_size()


def _from_environment() -> tuple[int, int]:
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not (rank and world_size):
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(f"RANK is {rank!r} and WORLD_SIZE {world_size!r}; both take whole numbers")
    return int(rank), int(world_size)


def _is_called_by_accelerate() -> bool:
    """A prepared loader leaves no mark on its dataset, but it is on the stack whenever a pass
    starts: in this process, in a forked worker, and while the dataset is pickled for a spawned one.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            return True
        frame = frame.f_back
    return False
