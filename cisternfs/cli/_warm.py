"""`cisternfs warm`: filling the disk tier before a job needs it."""

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from cisternfs.cli import _options
from cisternfs.cli._cache import Directory
from cisternfs.cli._terminal import byte_progress, format_bytes
from filesystem_api import Capability, Code, FileInfo, exception_for

if TYPE_CHECKING:
    from cisternfs._engine import Engine


def warm(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Files, folders or globs.")],
    directory: Directory = None,
    token: _options.Token = None,
    endpoint_url: _options.Endpoint = None,
    as_json: _options.Json = False,
) -> None:
    """Fetch objects into the disk cache, and check them. What it has is not fetched again."""
    from cistern_cache.disk import space_for, status
    from cisternfs import _disk
    from cisternfs._engine import resolve

    jobs: dict[Engine, dict[str, FileInfo]] = {}
    for url in urls:
        options = _options.storage_options(url, token, endpoint_url)
        engine, path = resolve(url, {**options, "read_cache_dir": directory})
        if not _disk.is_on(engine.settings):
            raise ValueError(
                "the disk cache is off: give --dir or set GCS_READ_CACHE_DIR, with a size above 0"
            )
        jobs.setdefault(engine, {}).update((info.path, info) for info in _files(engine, path))
    ledger = _disk.ledger_for(engine.settings)
    total = sum(info.size for files in jobs.values() for info in files.values())
    needed = sum(space_for(info.size) for files in jobs.values() for info in files.values())
    if needed > (cap := status(ledger).max_bytes):
        raise ValueError(
            f"the objects take {format_bytes(needed)} on disk, but the disk cache holds"
            f" {format_bytes(cap)}: name fewer, or raise GCS_READ_CACHE_DISK_SIZE_MB"
        )
    with byte_progress() as progress:
        task = progress.add_task("warming", total=total)
        for engine, files in jobs.items():
            _read_all(engine, list(files.values()), lambda count: progress.advance(task, count))
    count = sum(map(len, jobs.values()))
    hit, written = (
        int(sum(engine.stats()[name] for engine in jobs))
        for name in ("disk_hit_bytes", "disk_written_bytes")
    )
    if as_json:
        figures = {"objects": count, "bytes": total, "cached_bytes": hit, "added_bytes": written}
        typer.echo(json.dumps(figures, indent=2))
    else:
        typer.echo(
            f"{count} object{'s' * (count != 1)}, {format_bytes(total)}:"
            f" {format_bytes(written)} added, {format_bytes(hit)} cached already"
        )
    if hit + written < total:
        raise OSError(f"the disk cache did not take {format_bytes(total - hit - written)} of it")


def _files(engine: "Engine", path: str) -> list[FileInfo]:
    """A name with wildcards in it means the object of that very name, if there is one."""
    from cisternfs import _listing

    files = engine.files
    if Capability.LOCAL in files.capabilities:
        raise ValueError(f"{files.url(path)} is local, so it is never cached")
    found = _listing.named(files, path) if "/" in path or not _listing.has_magic(path) else []
    found = found or engine.glob(path)
    folders: set[str] = set()
    for info in [info for info in found if info.is_directory]:  # Sorted: parents come first.
        if info.path.rpartition("/")[0] not in folders:
            found += _listing.descendants(files, info.path)
        folders.add(info.path)
    if not found:
        raise exception_for(Code.NOT_FOUND, "no file matches", files.url(path))
    found = [info for info in found if not info.is_directory]
    for info in found:
        if info.version is None:
            raise ValueError(f"{files.url(info.path)} has no version, so it is never cached")
    return found


def _read_all(engine: "Engine", infos: list[FileInfo], advance: Callable[[int], object]) -> None:
    from cisternfs._parallel import Crew
    from cisternfs._streaming import stream, stream_count

    crew = Crew(stream_count(engine))

    def read(info: FileInfo) -> None:
        reader = engine.open(info.path, decode=False)
        with contextlib.closing(stream(engine, reader, info.size, lambda _: None, crew)) as pieces:
            for piece in pieces:
                advance(len(piece))

    crew.map(read, infos)
