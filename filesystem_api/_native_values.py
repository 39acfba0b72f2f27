"""Values and statuses on their way to and from C."""

import ctypes
import json
from collections.abc import Callable, Sequence
from typing import Any

from filesystem_api import _native_abi as abi
from filesystem_api._status import Code, StatusError
from filesystem_api._types import FileInfo, WriteOptions

_CODES = {code.value: code for code in Code}


def encode(text: str | None) -> bytes | None:
    if text is None:
        return None
    if "\0" in text:
        # C would take it for the end, and act on another name.
        raise StatusError(Code.INVALID_ARGUMENT, f"{text!r} holds a NUL character")
    return text.encode("utf-8", "surrogateescape")


def decode(text: bytes) -> str:
    return text.decode("utf-8", "surrogateescape")


def texts(values: Sequence[str]) -> Any:
    """Return an array of strings that ends in NULL."""
    return (ctypes.c_char_p * (len(values) + 1))(*map(encode, values))


def failure(status: abi.Status) -> StatusError:
    return StatusError(
        _CODES.get(status.code, Code.UNKNOWN), status.message.decode(errors="replace")
    )


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that takes a status last, and raise that status unless it is OK."""
    status = abi.Status.new()
    result = function(*arguments, status)
    if status.code:
        raise failure(status)
    return result


def checked_with_sink(
    function: Callable[[Any, abi.Status], None], sink: Callable[[bytes], object]
) -> None:
    """As `checked`, passing `sink` too. Its exception is carried around the C code."""
    raised: list[BaseException] = []

    def take(address: int, size: int) -> bool:
        try:
            if size and not raised:
                sink(ctypes.string_at(address, size))
        except BaseException as error:
            raised.append(error)
        return not raised

    try:
        checked(function, abi.Sink(take))
    except StatusError:
        if not raised:
            raise
    if raised:
        raise raised.pop()


def file_info(path: str, info: abi.FileInfo) -> FileInfo:
    return FileInfo(
        (path.rstrip("/") or path[:1]) if info.is_directory else path,
        info.size,
        info.is_directory,
        decode(info.version) or None,
        info.crc32c if info.has_crc32c else None,
        decode(info.encoding) or None,
        info.mtime_ns or None,
        info.growing,
    )


def write_options(options: WriteOptions) -> abi.WriteOptions:
    return abi.WriteOptions.new(
        options.exclusive,
        -1 if options.size_hint is None else options.size_hint,
        json.dumps(dict(options.attributes)).encode() if options.attributes else None,
    )
