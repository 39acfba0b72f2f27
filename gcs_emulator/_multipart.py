"""Splitting MIME multipart bodies. The `email` package would copy and decode a large upload."""

import re

from gcs_emulator._http import ApiError, Body


def split_headers(message: memoryview) -> tuple[dict[str, str], memoryview]:
    """Split a message at its first blank line. Header names come back in lower case."""
    blank = re.search(rb"\A\r?\n|\r?\n\r?\n", message)
    head, rest = (blank.start(), blank.end()) if blank else (len(message), len(message))
    lines = (line.decode("latin-1").partition(":") for line in bytes(message[:head]).splitlines())
    return {name.lower(): value.strip() for name, _, value in lines}, message[rest:]


def split_parts(content_type: str, body: Body) -> list[tuple[dict[str, str], memoryview]]:
    """Each part's headers and a view of its data. Like GCS, accepts bare line feeds."""
    declared = re.search(r"""boundary=["']?([^"';]+)""", content_type)
    if not declared:
        raise ApiError(400, "The Content-Type has no multipart boundary")
    marker = b"--" + declared[1].encode()
    view = memoryview(body)
    parts: list[tuple[dict[str, str], memoryview]] = []
    position = body.find(marker, 0)
    while position >= 0:
        position += len(marker)
        if body[position : position + 2] == b"--":
            return parts
        # The line ending in use decides whether a CR before the next marker is data.
        newline = b"\r\n" if body[position : position + 1] == b"\r" else b"\n"
        end = body.find(newline + marker, position)
        if end < 0:
            break
        parts.append(split_headers(view[position + len(newline) : end]))
        position = end + len(newline)
    raise ApiError(400, "The multipart body has no closing boundary")
