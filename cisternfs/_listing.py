"""Finding and globbing over any `Filesystem`, listing no more than a question needs."""

import re
from collections.abc import Callable, Iterator, Sequence

from cisternfs._parallel import Crew
from filesystem_api import FileInfo, Filesystem, ListOptions

_MAGIC = re.compile(r"[*?\[]")
_PARALLEL_LISTINGS = 32


def has_magic(pattern: str) -> bool:
    return _MAGIC.search(pattern) is not None


def join(directory: str, name: str) -> str:
    return directory + name if directory in ("", "/") else f"{directory}/{name}"


def unambiguous(directory: str) -> str:
    """The object `d//x` lies in the directory `d/`, which a plugin would take for `d`."""
    return directory + "/" if directory.endswith("/") and directory != "/" else directory


def entries(
    files: Filesystem, directory: str, options: ListOptions, details: bool = True
) -> list[FileInfo]:
    """List a directory, or return nothing if there is none. Details take 2 kB for each entry."""
    try:
        listed = files.list(unambiguous(directory), options)
        return list(listed) if details else [info._replace(details=None) for info in listed]
    except (FileNotFoundError, NotADirectoryError):
        return []


def descendants(
    files: Filesystem,
    directory: str,
    *,
    max_depth: int | None = None,
    prefix: str = "",
    versions: bool = False,
    details: bool = True,
) -> list[FileInfo]:
    """Return every file and directory beneath one, in no order."""
    if max_depth is None and directory:
        found = entries(files, directory, ListOptions(True, prefix, versions), details)
        return [*(info for info in found if not info.is_directory), *_directories(directory, found)]
    head, _, prefix = prefix.rpartition("/")
    if head:
        directory = join(directory, head)
        max_depth = max_depth and max_depth - head.count("/") - 1
    found = []
    level = (
        entries(files, directory, ListOptions(False, prefix, versions)) if max_depth != 0 else []
    )
    depth = 1
    while level:
        found += level
        if max_depth is not None and depth >= max_depth:
            break
        below = [info.path for info in level if info.is_directory]
        level = each(lambda path: entries(files, path, ListOptions(versions=versions)), below)
        depth += 1
    return found


def glob(files: Filesystem, pattern: str, max_depth: int | None = None) -> list[FileInfo]:
    """Match as fsspec does: `**` crosses folders, to `max_depth`; a final `/` wants folders."""
    return by_name(matches(files, pattern, max_depth))


def matches(files: Filesystem, pattern: str, max_depth: int | None = None) -> list[FileInfo]:
    """As `glob`, but in no order, and with a name that is both file and directory as each."""
    from fsspec.utils import glob_translate

    if not has_magic(pattern):
        return named(files, pattern)
    only_directories = pattern.endswith("/")
    segments = pattern.rstrip("/").split("/")
    directories = [""]
    found: list[FileInfo] = []
    for index, segment in enumerate(segments):
        last = index == len(segments) - 1
        if "**" in segment:
            found = _beneath(files, directories, max_depth, segments[index:])
            break
        if not (last or has_magic(segment)):
            directories = [join(path, segment) or "/" for path in directories]
            continue
        options = ListOptions(prefix=_MAGIC.split(segment)[0])
        fits = re.compile(glob_translate(segment)).match
        found = each(lambda path: entries(files, path, options), directories)  # noqa: B023
        found = [info for info in found if fits(info.path.rpartition("/")[2])]
        directories = [info.path for info in found if info.is_directory]
    fits = re.compile(glob_translate(pattern)).match
    slash = "/" if only_directories or segments[-1] == "**" else ""
    return [info for info in found if fits(info.path + slash if info.is_directory else info.path)]


def by_name(infos: Sequence[FileInfo]) -> list[FileInfo]:
    """Sort by path, with a name that is both file and directory as the file."""
    paths = {info.path: info for info in infos if info.is_directory}
    paths.update((info.path, info) for info in infos if not info.is_directory)
    return [paths[path] for path in sorted(paths)]


def _beneath(
    files: Filesystem, directories: list[str], max_depth: int | None, rest: list[str]
) -> list[FileInfo]:
    def with_itself(directory: str) -> list[FileInfo]:
        found = descendants(files, directory, max_depth=max_depth)
        if rest == ["**"] and directory:
            itself = [FileInfo(directory, is_directory=True)]
            found += itself if found else named(files, directory + "/")
        return found

    return each(with_itself, directories)


def named(files: Filesystem, path: str) -> list[FileInfo]:
    """Return what has exactly this name, if anything does."""
    try:
        return [files.stat(path)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _directories(top: str, found: list[FileInfo]) -> Iterator[FileInfo]:
    """Yield the directories below `top` that a recursive listing names or implies."""
    listed = {info.path: info for info in found if info.is_directory}
    yield from listed.values()
    seen = set(listed)
    for parent in {info.path.rpartition("/")[0] for info in found}:
        while len(parent) > len(top) and parent not in seen:
            seen.add(parent)
            yield FileInfo(parent, is_directory=True)
            parent = parent.rpartition("/")[0]


def each(ask: Callable[[str], list[FileInfo]], directories: list[str]) -> list[FileInfo]:
    """Ask about many directories at once, and return all of the answers."""
    return [info for found in Crew(_PARALLEL_LISTINGS).map(ask, directories) for info in found]
