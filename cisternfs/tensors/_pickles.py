"""Reading a pickle as data.

Nothing is imported and nothing that the pickle names is called: the caller's `find` decides what
each global stands for. Python's own unpickler can be restricted in that way too, but a few damaged
bytes make it allocate gigabytes or hash a deeply nested key, and it sets attributes as told.
"""

import pickletools
from collections.abc import Callable
from typing import IO, Any

from cisternfs.tensors._catalog import FormatError

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "UNICODE"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": list}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_pickle(
    stream: IO[bytes], find: Callable[[str], Any], load_persistent: Callable[[Any], Any]
) -> Any:
    """Return the value of the next pickle in `stream`.

    `find("module.name")` gives a global's stand-in, which the pickle may call. Sets come back as
    lists, dictionary keys as strings, and the state of objects is dropped.
    """
    machine = _Machine(find, load_persistent)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise FormatError(f"the pickle is damaged: {error!r:.200}") from None


class _Machine:
    def __init__(self, find: Callable[[str], Any], load_persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._find = find
        self._load_persistent = load_persistent

    def step(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in _LITERALS:
            stack.append(argument)
        elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif op == "MARK":
            self._marks.append(len(stack))
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in _CONTAINERS:
            stack.append(_CONTAINERS[op]())
        elif op in ("TUPLE", "FROZENSET") or op in _TUPLES:
            stack.append(tuple(self._take(_TUPLES.get(op))))
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1 if op == "APPEND" else None)
            stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS"):
            items = self._take(2 if op == "SETITEM" else None)
            stack[-1].update(zip(map(as_key, items[::2]), items[1::2], strict=True))
        elif op == "GLOBAL":
            stack.append(self._find(argument.replace(" ", ".")))
        elif op == "STACK_GLOBAL":
            stack.append(self._find(".".join(self._take(2))))
        elif op == "REDUCE":
            function, arguments = self._take(2)
            stack.append(function(*arguments))
        elif op == "BINPERSID":
            stack.append(self._load_persistent(stack.pop()))
        elif op == "BUILD":
            stack.pop()
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise FormatError(f"the pickle uses {op}, which plain weights do not need")

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError("the stack is empty")
        items = self.stack[start:]
        del self.stack[start:]
        return items


def as_key(key: Any) -> str:
    if isinstance(key, tuple) and len(key) <= 8 and all(isinstance(k, str | int) for k in key):
        return ".".join(f"{part!s:.1000}" for part in key)
    if key is None or isinstance(key, str | int | float):
        return str(key)
    raise FormatError(f"the pickle has a dictionary key of type {type(key).__name__}")
