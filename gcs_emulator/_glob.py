"""The `matchGlob` pattern language, whose rules differ from fnmatch's and pathlib's."""

import re

from gcs_emulator._http import ApiError

_TOKEN = re.compile(r"\\.|\*\*+/?|\[[!^]?+.[^\]]*\]|.", re.DOTALL)


def literal_prefix(glob: str) -> str:
    """Text that every match starts with."""
    return re.split(r"[*?\[{\\]", glob, maxsplit=1)[0]


def compile_glob(glob: str) -> re.Pattern[str]:
    invalid = ApiError(400, f"Invalid matchGlob: {glob!r}")
    if len(glob.encode()) > 1024:
        raise ApiError(400, "matchGlob is limited to 1024 bytes")
    pattern, depth = [], 0
    for match in _TOKEN.finditer(glob):
        token = match[0]
        if token in ("[", "\\") or (depth and token.startswith(("/", "**"))):
            raise invalid
        if token.startswith("**"):
            starts_segment = match.start() == 0 or glob[match.start() - 1] == "/"
            slash = token.lstrip("*")
            pattern.append("(?:.*/)?" if slash and starts_segment else f".*{slash}")
        elif token[0] == "[":
            negated = token[1] in "!^"
            members = (c if c == "-" else re.escape(c) for c in token[1 + negated : -1])
            pattern.append(f"[{'^' * negated}{''.join(members)}]")
        elif token == "{":
            depth += 1
            pattern.append("(?:")
        elif depth and token in ",}":
            depth -= token == "}"
            pattern.append("|" if token == "," else ")")
        else:
            pattern.append({"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1]))
    try:
        return re.compile("".join(pattern), re.DOTALL)
    except (re.error, RecursionError):
        raise invalid from None
