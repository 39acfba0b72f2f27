"""What the state dicts have in common. Each holds only plain values, so JSON can store it."""

from collections.abc import Mapping
from typing import Any

VERSION = 1


def new_state(kind: str, **fields: Any) -> dict[str, Any]:
    return {"kind": kind, "version": VERSION, **fields}


def check_state(state: Any, kind: str, fields: Mapping[str, type]) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(f"this is not what {kind}.state_dict() returns: {state!r:.200}")
    if state.get("version") != VERSION:
        found = state.get("version")
        raise ValueError(f"the state is in version {found!r}, but this cisternfs reads {VERSION}")
    for name, wanted in fields.items():
        if name not in state or not isinstance(value := state[name], wanted):
            raise ValueError(f"the state is damaged: it has no {wanted.__name__} named {name!r}")
        if isinstance(value, int) and value < 0:
            raise ValueError(f"the state is damaged: its {name!r} is {value}")


def still_applies(saved_epoch: int, chosen_epoch: int | None) -> bool:
    """Whether a loaded position is used, given what `set_epoch` last said."""
    if chosen_epoch is not None and chosen_epoch < saved_epoch:
        raise ValueError(
            f"the loaded state is in epoch {saved_epoch}, but set_epoch({chosen_epoch}) was "
            "called: save the epoch with the state, and go on from there"
        )
    return chosen_epoch in (None, saved_epoch)
