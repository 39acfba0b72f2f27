"""Files written by `torch.save`, read without torch.

A pickle describes each tensor as a view of a storage. Since torch 1.6 the pickle and the storages
are members of a zip archive. Before that, five pickles (a magic number, a version, the platform,
the value, the storages' keys) came first, and then each storage after its length.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cisternfs.tensors import _zip
from cisternfs.tensors._catalog import (
    MAX_HEADER_BYTES,
    Entry,
    FormatError,
    TensorFile,
    checked_shape,
    is_count,
)
from cisternfs.tensors._dtypes import BY_NAME, BYTES, DType
from cisternfs.tensors._pickles import as_key, read_pickle
from cisternfs.tensors._views import View

MAX_DEPTH = 64
_LEGACY_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[2:]
_STORAGE_DTYPES = {
    "torch.storage.UntypedStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.BFloat16Storage": "bfloat16",
    "torch.HalfStorage": "float16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
}


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: DType
    length: int


@dataclass(frozen=True, repr=False)
class _Tensor:
    storage: Any
    first: Any
    shape: Any
    strides: Any
    dtype: Any
    flags: Any


def is_legacy(head: bytes) -> bool:
    return head.startswith(pickle.PROTO) and _LEGACY_MAGIC in head[:32]


def find_root(members: Mapping[str, _zip.Member]) -> str | None:
    """Return the folder of the archive that holds the pickle, if torch wrote the archive."""
    return next(
        (p.removesuffix("data.pkl") for p in members if p.partition("/")[2] == "data.pkl"), None
    )


def parse_zip(file: TensorFile, members: Mapping[str, _zip.Member], root: str, name: str) -> None:
    """Fill in `file`. A tensor that was saved by itself is called `name`."""
    member, order = members[root + "data.pkl"], members.get(root + "byteorder")
    if member.size > MAX_HEADER_BYTES:
        raise FormatError(f"the pickle takes {member.size} bytes; the limit is {MAX_HEADER_BYTES}")
    if order and _zip.read_member(file, order, 8) != b"little":
        raise FormatError("the checkpoint was written on a big-endian machine")
    value = read_pickle(io.BytesIO(_zip.read_member(file, member, member.size)), _find, _storage)
    folder = root + "data/"
    storages = {p.removeprefix(folder): m for p, m in members.items() if p.startswith(folder)}
    _add_entries(file, _flatten(value, name, member.size), storages)


def parse_legacy(file: TensorFile, name: str) -> None:
    seen: dict[str, _Storage] = {}

    def remember(identity: Any) -> _Storage:
        storage = _storage(identity)
        return seen.setdefault(storage.key, storage)

    stream: Any = _zip.HeaderStream(file)
    with stream:
        *_, value, keys = (read_pickle(stream, _find, remember) for _ in range(5))
        pickle_bytes = end = stream.tell()
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in seen for k in keys):
        raise FormatError("the list of storages is damaged")
    storages = {}
    for key in keys:
        storage = seen[key]
        storages[key] = _zip.Member(end + 8, storage.length * storage.dtype.array.itemsize, None)
        file.held.append((end, storage.length.to_bytes(8, "little")))
        end += 8 + storages[key].size
    if end > file.size:
        raise FormatError(f"the storages end at byte {end}, but the file has only {file.size}")
    _add_entries(file, _flatten(value, name, pickle_bytes), storages)


def _storage(identity: Any) -> _Storage:
    kind, dtype, key, _device, length, *view = identity
    if kind != "storage" or not isinstance(dtype, DType) or not is_count(length) or any(view):
        raise FormatError("the pickle refers to something other than a plain storage")
    return _Storage(as_key(key), dtype, length)


def _tensor_v2(storage: Any, first: Any, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    return _Tensor(storage, first, shape, strides, storage.dtype, rest[2] if rest[2:] else None)


def _tensor_v3(storage: Any, first: Any, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    return _Tensor(storage, first, shape, strides, rest[2], rest[3] if rest[3:] else None)


def _tensor_with_attributes(rebuild: Any, _type: Any, arguments: Any, _state: Any) -> _Tensor:
    if rebuild is not _tensor_v2 and rebuild is not _tensor_v3:
        raise FormatError("the pickle holds a tensor subclass")
    tensor: _Tensor = rebuild(*arguments)
    return tensor


def _first(value: Any = None, *_: Any) -> Any:
    return value


def _dictionary(items: Any = ()) -> dict[str, Any]:
    if isinstance(items, dict):
        return items
    # Python 2 passed the items as a list. Emptying it keeps a repeated call from being quadratic.
    result = {as_key(key): value for key, value in items}
    if items:
        items.clear()
    return result


_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Tensor": None,
    "torch.Size": _first,
    "torch.device": _first,
    "collections.OrderedDict": _dictionary,
    "collections.Counter": _dictionary,
    **{
        f"{module}.{name}": lambda *_: None
        for module in ("builtins", "__builtin__")
        for name in ("set", "frozenset", "bytes", "bytearray", "complex")
    },
    "_codecs.encode": lambda *_: None,
    **{f"torch.{name}": dtype for name, dtype in BY_NAME.items()},
    **{name: BY_NAME[dtype] for name, dtype in _STORAGE_DTYPES.items()},
}


def _find(name: str) -> Any:
    if name not in _GLOBALS:
        raise FormatError(
            f"the pickle refers to {name!r:.200}; only dense tensors and plain containers are "
            "loaded, so save a state_dict()"
        )
    return _GLOBALS[name]


def _flatten(value: Any, name: str, pickle_bytes: int) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested containers, named by their keys joined with dots."""
    # A pickle can share one container among many parents, or put it inside itself.
    allowance = 256 * pickle_bytes
    pending: list[tuple[str, Any, int]] = [("", value, 0)]
    while pending:
        path, value, depth = pending.pop()
        if isinstance(value, DType) or not isinstance(value, dict | list | tuple):
            yield (path if depth else name), value
            continue
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            pending.append((f"{path}.{key}" if depth else str(key), child, depth + 1))
            allowance -= 64 + len(pending[-1][0])
            if depth == MAX_DEPTH or allowance < 0:
                raise FormatError(f"the pickle repeats itself or nests over {MAX_DEPTH} deep")


def _add_entries(
    file: TensorFile, leaves: Iterator[tuple[str, Any]], storages: Mapping[str, _zip.Member]
) -> None:
    for name, leaf in reversed(list(leaves)):
        if isinstance(leaf, _Tensor):
            file.entries.append(_entry(file, name, leaf, storages))
        elif isinstance(leaf, str | int | float):
            file.metadata[name] = str(leaf)
    file.entries.sort(key=lambda entry: entry.position)


def _entry(
    file: TensorFile, name: str, tensor: _Tensor, storages: Mapping[str, _zip.Member]
) -> Entry:
    if not isinstance(tensor.storage, _Storage) or tensor.storage.key not in storages:
        raise FormatError(f"the storage of tensor {name!r} is missing")
    if tensor.flags:
        raise FormatError(f"tensor {name!r} was saved without resolve_conj() or resolve_neg()")
    member = storages[tensor.storage.key]
    dtype = tensor.dtype if isinstance(tensor.dtype, DType) else BYTES
    itemsize = dtype.array.itemsize
    shape = checked_shape(tensor.shape, itemsize, name)
    strides = tensor.strides if isinstance(tensor.strides, tuple) else (None,)
    if (
        dtype is not tensor.dtype
        or len(strides) != len(shape)
        or not all(is_count(n) and is_count(n * itemsize) for n in (tensor.first, *strides))
    ):
        raise FormatError(f"the description of tensor {name!r} is damaged")
    view = View(tensor.first * itemsize, shape, strides, itemsize)
    if not view.span:
        view = View.contiguous(0, shape, itemsize)
    if view.offset + view.span > member.size:
        raise FormatError(f"tensor {name!r} reaches past the {member.size} bytes of its storage")
    return Entry(
        name, file, dtype, view._replace(offset=member.base + view.offset), member.deflated
    )
