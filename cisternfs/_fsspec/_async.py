"""fsspec's coroutines, on the caller's own event loop.

They are built on the synchronous methods rather than the other way round, so a program that never
awaits has no loop for a fork to break. Reads take no thread while they wait; the rest borrow one.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Self

from cisternfs._engine import Engine
from cisternfs._fsspec._base import as_asked
from cisternfs._fsspec._copying import CopyingFileSystem
from cisternfs._fsspec._reading import as_slice
from filesystem_api import ObjectChangedError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_THREADS = 64


@functools.cache
def _executor(pid: int) -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS, "cisternfs-async")


async def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import asyncio

    call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_executor(os.getpid()), call)


def threaded(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Return the coroutine that goes with the method `name`."""

    async def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("batch_size", None)
        return await in_thread(getattr(self, name), *args, **kwargs)

    method.__name__ = f"_{name}"
    return method


class AsyncMethodsFileSystem(CopyingFileSystem):
    async_impl = True

    def __init__(self, engine: Engine, options: Mapping[str, Any]) -> None:
        super().__init__(engine, options)
        self.asynchronous = bool(options.get("asynchronous"))
        self.batch_size = options.get("batch_size")
        self._loop = options.get("loop")

    @property
    def loop(self) -> Any:
        """For callers of `fsspec.asyn.sync`. Nothing here uses it."""
        from fsspec.asyn import get_loop

        return self._loop or (None if self.asynchronous else get_loop())

    async def _cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        import asyncio

        transfer = self._reader(path, kwargs).start_slices([as_slice(start, end)])
        if not transfer.done():
            loop, done = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(done.set)

            transfer.add_done_callback(wake)
            try:
                await done.wait()
            except BaseException:
                transfer.stop()
                raise
        try:
            return transfer.wait()[0]
        except ObjectChangedError as error:
            raise as_asked(error, self._locate(path, kwargs)[1]) from None

    async def _walk(self, path: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        levels = self.walk(path, *args, **kwargs)
        while level := await in_thread(next, levels, None):
            yield level

    async def open_async(self, path: Any, mode: str = "rb", **kwargs: Any) -> "AsyncFile":
        if "b" not in mode:
            raise ValueError(f"mode is {mode!r}, but open_async takes binary modes only")
        return AsyncFile(await in_thread(self.open, path, mode, **kwargs))

    _cat = threaded("cat")
    _cat_ranges = threaded("cat_ranges")
    _copy = threaded("copy")
    _cp_file = threaded("cp_file")
    _du = threaded("du")
    _exists = threaded("exists")
    _expand_path = threaded("expand_path")
    _find = threaded("find")
    _get = threaded("get")
    _get_file = threaded("get_file")
    _glob = threaded("glob")
    _info = threaded("info")
    _isdir = threaded("isdir")
    _isfile = threaded("isfile")
    _ls = threaded("ls")
    _makedirs = threaded("makedirs")
    _mkdir = threaded("mkdir")
    _mv = threaded("mv")
    _mv_file = threaded("mv_file")
    _pipe = threaded("pipe")
    _pipe_file = threaded("pipe_file")
    _put = threaded("put")
    _put_file = threaded("put_file")
    _rm = threaded("rm")
    _rm_file = threaded("rm_file")
    _rmdir = threaded("rmdir")
    _size = threaded("size")
    _sizes = threaded("sizes")


class AsyncFile:
    """A file whose `read`, `write` and `close` are awaited."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    async def read(self, length: int = -1) -> Any:
        return await in_thread(self._file.read, length)

    async def write(self, data: Any) -> Any:
        return await in_thread(self._file.write, data)

    async def flush(self, force: bool = False) -> None:
        self._file.flush()

    async def close(self) -> None:
        await in_thread(self._file.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *outcome: Any) -> None:
        await in_thread(self._file.__exit__, *outcome)
