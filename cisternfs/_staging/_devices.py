"""The device interface, and its plain form, whose copies are over when `copy` returns."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol


class Event(Protocol):
    """The end of some copies. `torch.cuda.Event` is one."""

    def query(self) -> bool:
        """Return whether the copies are over."""

    def synchronize(self) -> None:
        """Block until the copies are over."""


class Device:
    """Where tensors live, and how bytes get there. For one thread at a time."""

    pins = False
    """Whether copies are faster from page-locked memory, so that `pin` is worth calling."""

    def __init__(self, name: str = "cpu") -> None:
        self.name = name
        """As torch spells it."""
        self.is_host = name == "cpu"
        """Whether a download can land straight in this device's tensors."""

    def pin(self, memory: memoryview) -> None:
        """Page-lock `memory`, which starts on a page and stays alive until `unpin`."""

    def unpin(self, memory: memoryview) -> None:
        """Undo `pin`. No copy from `memory` may be running."""

    def copy(self, pairs: Sequence[tuple[Any, Any]]) -> Event | None:
        """Start copying each `(target, source)`. Shapes are equal; strides and dtypes need not be.

        The copies follow earlier ones, and all work that the caller has queued on the device.
        Until the event is over the sources must not change and the targets must not be freed.
        `None` means that they are over already.
        """
        for target, source in pairs:
            target[...] = source
        return None

    def publish(self, event: Event | None) -> None:
        """Make what the caller does next on the device follow `event`, without blocking if able."""
        if event is not None:
            event.synchronize()


def import_torch(purpose: str) -> Any:
    """Return the torch module, or say that `purpose` needs it and how to get it."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"{purpose} needs PyTorch: pip install 'cisternfs[torch]'"
        raise ModuleNotFoundError(message, name="torch") from None
    return torch


def open_device(device: Any) -> Device:
    """Return the `Device` for anything that `torch.device` takes.

    Asking for CUDA on a machine without it gives the CPU, with a `RuntimeWarning`.
    """
    if isinstance(device, Device):
        return device
    if device == "cpu":
        return Device()
    torch = import_torch(f"device={device!r}")
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if target.type != "cuda":
        return Device("cpu" if target.type == "cpu" else str(target))
    if not torch.cuda.is_available():
        message = f"CUDA is not available: tensors meant for {target} stay on the CPU, unpinned"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Device()
    from cisternfs._staging._cuda import CudaDevice

    return CudaDevice(torch.cuda.current_device() if target.index is None else target.index)
