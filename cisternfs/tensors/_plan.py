"""From the caller's `names`, `slices` and `dtype` to the list of loads. No I/O."""

import collections
import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cisternfs._staging import Device
from cisternfs.tensors._catalog import Entry, TensorFile
from cisternfs.tensors._dtypes import DType, parse_dtype
from cisternfs.tensors._frameworks import Framework
from cisternfs.tensors._views import Box, Part, View, parse_index, whole

Names = str | Iterable[str] | Callable[[str], bool]
Slices = Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any]
Choice = tuple[Entry, Part | None]
"""A tensor, and the part of it wanted if that is not the tensor as it was saved."""


class Request(NamedTuple):
    """The arguments of `load_tensors`, unchecked."""

    url: Any
    device: Any
    framework: str
    dtype: Any
    names: Names | None
    slices: Slices | None
    storage_options: Mapping[str, Any] | None

    def repeatable(self) -> "Request":
        """Return it with lists in place of iterators."""
        url, names = (list(x) if isinstance(x, Iterator) else x for x in (self.url, self.names))
        return self._replace(url=url, names=names)


class Result(NamedTuple):
    """A tensor for the caller: a load's target reshaped or, with `view`, a view into it."""

    name: str
    shape: tuple[int, ...]
    view: View | None = None


@dataclass(eq=False, slots=True)
class Load:
    """Elements of a file, and the tensor that they go into."""

    entry: Entry
    view: View
    """The elements read."""
    dtype: DType
    """Of the target."""
    device: Device
    results: list[Result] = field(default_factory=list)
    kept: Box | None = None
    """The part of `view` that the target holds, where other ranks want the rest."""
    target: Any = None
    """Allocated when its first bytes are due, unless the caller gave one."""
    memory: memoryview | None = None
    """The target's bytes, if they are in host memory and in C order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape if self.kept is None else tuple(map(len, self.kept))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.array.itemsize

    @property
    def takes_file_bytes(self) -> bool:
        """Whether stored bytes can go into the target unchanged."""
        addressable = self.device.is_host if self.target is None else self.memory is not None
        return addressable and self.kept is None and self.dtype == self.entry.dtype


class Globs:
    """Patterns for tensor names. A pattern also matches the name that it spells."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._unmatched = dict.fromkeys(patterns)
        if not all(isinstance(pattern, str) for pattern in self._unmatched):
            raise TypeError("tensor names and patterns must be strings")
        self._literals = set(self._unmatched)
        self._wild = {
            pattern: re.compile(fnmatch.translate(pattern)).match
            for pattern in self._unmatched
            if re.search(r"[*?\[]", pattern)
        }

    def matching(self, name: str) -> list[str]:
        """Return the patterns that match: the name itself, then the others in their order."""
        found = [name] if name in self._literals else []
        found += [pattern for pattern, match in self._wild.items() if match(name)]
        for pattern in found:
            self._unmatched.pop(pattern, None)
        return found

    def __call__(self, name: str) -> bool:
        return bool(self.matching(name))

    def check_all_matched(self) -> None:
        if self._unmatched:
            raise KeyError(f"no tensor matches {', '.join(map(repr, list(self._unmatched)[:10]))}")


def name_filter(names: Names | None) -> Callable[[str], bool] | None:
    if names is None or callable(names):
        return names
    return Globs([names] if isinstance(names, str) else names)


def choose(
    entries: Iterable[Entry], wanted: Callable[[str], bool] | None, slices: Slices | None
) -> list[Choice]:
    chosen = [entry for entry in entries if wanted is None or wanted(entry.name)]
    if isinstance(wanted, Globs):
        wanted.check_all_matched()
    if slices is None:
        return [(entry, None) for entry in chosen]
    if callable(slices):
        return [with_index(entry, slices(entry.name, entry.view.shape)) for entry in chosen]
    if not isinstance(slices, Mapping):
        raise TypeError("slices must map globs to indices, or be a function of name and shape")
    globs = Globs(slices)
    matches = ((entry, globs.matching(entry.name)) for entry in chosen)
    return [with_index(entry, slices[found[0]] if found else None) for entry, found in matches]


def with_index(entry: Entry, index: Any) -> Choice:
    if index is None:
        return entry, None
    shape = entry.view.shape
    part = parse_index(index, shape, entry.name)
    return entry, (None if part == (whole(shape), shape) else part)


def whole_files(entries: Iterable[Entry]) -> set[TensorFile]:
    """Return the files that have all their tensors among `entries`."""
    counts = collections.Counter(entry.file for entry in entries)
    return {file for file, count in counts.items() if count == len(file.entries)}


def plan_loads(
    choices: Sequence[Choice], framework: Framework, device: Device, dtype: Any = None
) -> list[Load]:
    """Return loads in the order of `choices`, which must be the order in the files."""
    cast = None if dtype is None else framework.result_dtype(parse_dtype(dtype), "dtype=")
    if cast is not None and cast.kind is None:
        raise ValueError(f"dtype= takes a floating-point, integer or complex dtype, not {dtype!r}")
    loads = []
    for family in _families(choices):
        entry, part = family[0]
        result = framework.result_dtype(entry.dtype, entry.name)
        if cast is not None and cast.kind == result.kind:
            result = cast
        view = entry.view
        if part is not None:
            view, results = view.select(part.box), [Result(entry.name, part.shape)]
        elif len(family) == 1 and (view.is_contiguous() or not view.span):
            results = [Result(entry.name, view.shape)]
        else:
            # Load the memory as it lies, and rebuild the views: strides and sharing survive.
            results = [Result(each.name, each.view.shape, each.view) for each, _ in family]
            end = max(each.view.offset + each.view.span for each, _ in family)
            length = (end - view.offset) // view.itemsize
            view = View(view.offset, (length,), (1,), view.itemsize)
        loads.append(Load(entry, view, result, device, results))
    return loads


def _families(choices: Sequence[Choice]) -> Iterator[list[Choice]]:
    """Group the whole tensors whose stored elements overlap; every other stands alone."""
    family: list[Choice] = []
    apart: list[list[Choice]] = []
    end = 0
    for choice in choices:
        entry, part = choice
        span = entry.view.span
        if part is not None or not span:
            apart.append([choice])
        elif family and entry.view.offset < end and _share_storage(entry, family[0][0]):
            family.append(choice)
            end = max(end, entry.view.offset + span)
        else:
            yield from filter(None, (family, *apart))
            family, apart, end = [choice], [], entry.view.offset + span
    yield from filter(None, (family, *apart))


def _share_storage(a: Entry, b: Entry) -> bool:
    return a.file is b.file and a.member == b.member and a.dtype == b.dtype
