"""What the URLs given to a file command stand for.

One with wildcards in it means the file or folder of that very name if there is one, and is a
pattern otherwise.
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from cisternfs.cli import _options
from cisternfs.cli._terminal import report
from filesystem_api import Code, FileInfo

if TYPE_CHECKING:
    from cisternfs._place import Place

Urls = Annotated[list[str], typer.Argument(metavar="URL...", help="Files, folders or globs.")]
Recursive = Annotated[
    bool, typer.Option("--recursive", "-r", "-R", help="Take folders with all that is in them.")
]


class Access(NamedTuple):
    """The command's options that say how to reach a store."""

    token: str | None
    endpoint_url: str | None
    option: list[str] | None

    def place(self, url: str) -> "Place":
        from cisternfs._place import Place

        if not url:  # As an unset shell variable gives it. It must not mean this folder.
            raise typer.BadParameter("a URL is empty")
        options = _options.storage_options(url, self.token, self.endpoint_url)
        try:
            return Place(url, options | _options.parse_options(self.option))
        except TypeError as error:
            raise typer.BadParameter(str(error), param_hint="--option") from None


class Failures:
    """Lets a command go on to its next file after a failure, and exit with 1 in the end."""

    def __init__(self) -> None:
        self._failed = False

    def add(self, error: Exception) -> None:
        report(error)
        self._failed = True

    @contextlib.contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            self.add(error)

    def exit(self) -> None:
        raise typer.Exit(int(self._failed))


class Found(NamedTuple):
    infos: list[FileInfo]
    """Sorted, and never empty."""
    by_pattern: bool


def find(place: "Place") -> Found:
    from cisternfs import _listing
    from cisternfs._fsspec._selection import is_pattern

    if not is_pattern(place.fs, place.path):
        return Found([place.files.stat(place.path)], False)
    infos = _listing.matches(place.files, place.path)
    if place.path.rstrip("/").endswith("/**"):  # It matches its own folder too.
        infos = [info for info in infos if info.path != place.path.rstrip("/")[:-3]]
    if not infos:
        raise place.error(Code.NOT_FOUND, "nothing matches")
    return Found(in_order(infos), True)


def with_contents(place: "Place", found: Found) -> list[FileInfo]:
    """Add all that lies beneath. In an object store, a file's name may be a folder's too."""
    from cisternfs import _listing
    from cisternfs._fsspec._selection import outermost

    infos = list(found.infos)
    if not (found.by_pattern or infos[0].is_directory or place.has_real_directories):
        infos += filter(None, [place.look(place.path + "/")])
    tops = outermost([info.path for info in infos if info.is_directory])
    return in_order(infos + _listing.each(lambda top: _listing.descendants(place.files, top), tops))


def in_order(infos: list[FileInfo]) -> list[FileInfo]:
    distinct = {(info.path, info.is_directory): info for info in infos}
    return [distinct[key] for key in sorted(distinct)]


def record(place: "Place", info: FileInfo) -> dict[str, Any]:
    """Describe a file or folder for `--json`. A folder's URL ends in a slash."""
    url = place.url_of(info.path)
    modified = None if info.mtime_ns is None else datetime.fromtimestamp(info.mtime_ns / 1e9, UTC)
    return {
        "url": url + "/" if info.is_directory and info.path not in ("", "/") else url,
        "type": "directory" if info.is_directory else "file",
        "size": info.size,
        "modified": modified and modified.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "version": info.version,
    }
