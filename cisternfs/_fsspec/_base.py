"""What every part of an fsspec filesystem here stands on: its engine, its paths, its metadata."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path, tokenize

from cistern_cache import Reader
from cisternfs import _listing
from cisternfs._engine import Engine
from cisternfs._gcs_options import IDENTITY_VARIABLES
from cisternfs._parallel import Crew
from cisternfs._settings import FIELDS
from filesystem_api import Code, FileInfo, ListOptions, ObjectChangedError, exception_for

Info = dict[str, Any]

_VARIABLES = (*FIELDS, *IDENTITY_VARIABLES, "STORAGE_EMULATOR_HOST", "GCSFS_DEFAULT_PROJECT")
PARALLEL_STATS = 32


class _Environment:
    """The variables that decide an engine, so that fsspec's instance cache tells them apart."""

    def __get__(self, instance: object, owner: type) -> list[str | None]:
        return [os.environ.get(name) for name in _VARIABLES]


class BaseFileSystem(AbstractFileSystem):  # type: ignore[misc]
    _extra_tokenize_attributes = ("_environment",)
    _environment = _Environment()
    _schemes: tuple[str, ...] = ()
    local_file = False
    decode = True
    """Whether gzip-encoded files give their decoded bytes, unless a call says otherwise."""

    def __init__(self, engine: Engine, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self._engine = engine
        self.decode = options.get("decode", True)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        """Unlike fsspec's, keeps a final slash: it tells a folder from a file of the same name."""
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        scheme, separator, rest = stringify_path(path).partition("://")
        return rest if separator and scheme.lower() in cls._schemes else scheme + separator + rest

    def stats(self) -> dict[str, float]:
        """Return the counters of the engine that this object shares. docs/caching.md has them."""
        return self._engine.stats()

    def invalidate_cache(self, path: Any = None) -> None:
        """Ask again about everything. Blocks stay, since each belongs to one version."""
        self._engine.cache.forget(None)

    def info(self, path: Any, **kwargs: Any) -> Info:
        path, version = self._locate(path, kwargs)
        if kwargs.get("refresh"):
            self._engine.cache.forget(path)
        return self._describe(self._stat(path, version))

    def exists(self, path: Any, **kwargs: Any) -> bool:
        """Unlike fsspec's, a failure to find out is an error rather than False."""
        return self._glance(*self._locate(path, kwargs)) is not None

    def isfile(self, path: Any) -> bool:
        info = self._glance(*self._locate(path, {}))
        return info is not None and not info.is_directory

    def isdir(self, path: Any) -> bool:
        """Like `info`, takes a name that is both for the file, unless it ends in a slash."""
        info = self._glance(*self._locate(path, {}))
        return info is not None and info.is_directory

    def ls(
        self,
        path: Any,
        detail: bool = False,
        prefix: str = "",
        versions: bool = False,
        refresh: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        path, version = self._locate(path, kwargs)
        if refresh:
            self._engine.cache.forget(path)
        files = self._engine.files
        head, slash, prefix = prefix.rpartition("/")
        if slash:
            path = _listing.join(_directory(path), head + slash)
        try:
            options = ListOptions(False, prefix, versions)
            directory = _listing.unambiguous(_directory(path))
            found = [] if version else list(files.list(directory, options))
        except (FileNotFoundError, NotADirectoryError):
            found = [] if slash else [files.stat(path)]
        if version:
            found = [self._stat(path, version)]
        found.sort(key=lambda info: (info.path, info.is_directory))
        if detail:
            return [self._describe(info) | {"name": self._name(info, versions)} for info in found]
        return [self._name(info, versions) for info in found]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        versions: bool = False,
        **kwargs: Any,
    ) -> Any:
        check_depth(maxdepth)
        (path, version), files = self._locate(path, {}), self._engine.files
        if version is not None:
            info = self._glance(path, version)
            names = [self._name(info, True)] if info else []
            return {name: self.info(name) for name in names} if detail else names
        top = _directory(path)
        found = _listing.descendants(
            files, top, max_depth=maxdepth, prefix=prefix, versions=versions, details=detail
        )
        if top and not prefix:
            found += [FileInfo(top, is_directory=True)] if found else _listing.named(files, path)
        if not withdirs:
            found = [info for info in found if not info.is_directory]
        found.sort(key=lambda info: (info.path, not info.is_directory))
        named = {self._name(info, versions): info for info in found}
        return {name: self._describe(named[name]) for name in named} if detail else list(named)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        check_depth(maxdepth)
        if self._locate(path, {})[1] is not None:
            return self.find(path, detail=kwargs.get("detail", False))
        found = _listing.glob(self._engine.files, self._strip_protocol(path), maxdepth)
        if not kwargs.get("withdirs", True):
            found = [info for info in found if not info.is_directory]
        if kwargs.get("detail"):
            return {info.path: self._describe(info) for info in found}
        return [info.path for info in found]

    def walk(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        top = _listing.unambiguous(_directory(self._strip_protocol(path)))
        return super().walk(top, *args, **kwargs)

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        found = self.find(path, maxdepth=maxdepth, withdirs=withdirs, detail=True, **kwargs)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def sizes(self, paths: Iterable[Any], batch_size: int | None = None) -> list[int]:
        return Crew(batch_size or PARALLEL_STATS).map(self.size, list(paths))

    def modified(self, path: Any) -> datetime:
        info = self._stat(*self._locate(path, {}))
        if info.mtime_ns is None:
            code = Code.IS_A_DIRECTORY if info.is_directory else Code.UNIMPLEMENTED
            raise exception_for(code, "it has no time of change", self._engine.files.url(info.path))
        return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=info.mtime_ns // 1000)

    def ukey(self, path: Any) -> str:
        """Return a hash that changes with the content, and not with the metadata."""
        info = self._stat(*self._locate(path, {}))
        return str(tokenize(info.path, info.size, info.version or info.mtime_ns))

    def checksum(self, path: Any) -> int:
        return int(self.ukey(path), 16)

    def _locate(self, path: Any, options: Mapping[str, Any]) -> tuple[str, str | None]:
        """Return the plugin's path, and the version that the path or the options ask for."""
        return self._strip_protocol(path), None

    def _reader(self, path: Any, options: Mapping[str, Any]) -> Reader:
        path, version = self._locate(path, options)
        return self._engine.open(path, version, decode=options.get("decode", self.decode))

    def _stat(self, path: str, version: str | None) -> FileInfo:
        try:
            return self._engine.files.stat(path, version)
        except ObjectChangedError as error:
            raise as_asked(error, version) from None

    def _glance(self, path: str, version: str | None) -> FileInfo | None:
        try:
            return self._engine.cache.stat(path, version, complete=False)
        except (FileNotFoundError, NotADirectoryError, ObjectChangedError):
            return None

    def _name(self, info: FileInfo, with_version: bool) -> str:
        return info.path

    def _describe(self, info: FileInfo) -> Info:
        kind = "directory" if info.is_directory else "file"
        described = {**(info.details or {}), "name": info.path, "size": info.size, "type": kind}
        if info.version is not None:
            described.setdefault("etag", info.version)
        if info.mtime_ns is not None:
            described["mtime"] = info.mtime_ns / 1e9
        return described


def as_asked(error: ObjectChangedError, version: str | None) -> OSError:
    """To a caller who named a version, one that is gone is a file that is missing."""
    if version is None:
        return error
    return exception_for(Code.NOT_FOUND, f"there is no version {version}", error.filename)


def _directory(path: str) -> str:
    return path if path == "/" else path.removesuffix("/")


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")
