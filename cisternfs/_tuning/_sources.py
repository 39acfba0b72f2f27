"""Finding trace files, and bringing those in a bucket to this machine."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cistern_cache.trace import SUFFIX, TraceError
from cisternfs._engine import resolve
from cisternfs._listing import has_magic
from cisternfs._reader import FileReader
from filesystem_api import ListOptions, split_url


def trace_files(
    sources: Sequence[str], scratch: Path, options_for: Callable[[str], Mapping[str, Any]]
) -> list[Path]:
    """Each source is a file, a folder or a glob, here or at a URL. Downloads go to `scratch`."""
    found: dict[object, Path] = {}
    for source in sources:
        scheme, path = split_url(source)
        if scheme in ("", "file"):
            files = list(_local(os.path.expanduser(path)))
        else:
            files = list(_downloaded(source, options_for(source), scratch))
        if not files:
            raise TraceError(
                f"{source} has no traces: set GCS_READ_CACHE_TRACE to a folder, and run a job "
                "that reads through cisternfs"
            )
        for name, file in files:
            # A recorder's names are unique, so a copy of a file is not counted twice.
            found.setdefault((name, file.stat().st_size), file)
    return list(found.values())


def _local(source: str) -> Iterator[tuple[str, Path]]:
    matches = (
        sorted(glob.glob(source)) if has_magic(source) and not os.path.exists(source) else None
    )
    for path in map(Path, [source] if matches is None else matches):
        if path.is_dir():
            yield from ((each.name, each) for each in sorted(path.rglob(f"*{SUFFIX}")))
        else:
            path.stat()
            yield path.name, path


def _downloaded(url: str, options: Mapping[str, Any], scratch: Path) -> Iterator[tuple[str, Path]]:
    engine, path = resolve(url, options)
    for match in engine.glob(path) if has_magic(path) else [engine.files.stat(path)]:
        names = [match.path]
        if match.is_directory:
            listed = engine.files.list(match.path, ListOptions(recursive=True))
            names = sorted(info.path for info in listed if info.path.endswith(SUFFIX))
        for name in names:
            copy = scratch / f"{os.urandom(8).hex()}{SUFFIX}"
            with copy.open("wb") as target:
                shutil.copyfileobj(FileReader(engine.open(name)), target, 8 << 20)
            yield name.rpartition("/")[2], copy
