"""Batches: up to 100 JSON API calls as the parts of one request."""

import secrets
from http.client import responses
from urllib.parse import parse_qsl, urlsplit

from gcs_emulator._call import Call
from gcs_emulator._http import ApiError, Reply, Request, error_reply
from gcs_emulator._multipart import split_headers, split_parts
from gcs_emulator._state import State

PATH = "/batch/storage/v1"
_MAX_CALLS = 100
_MAX_BYTES = 10 << 20
_INHERITED = ("authorization", "x-goog-user-project", "x-retry-test-id")


def serve(state: State, request: Request) -> Reply:
    if len(request.body) >= _MAX_BYTES:
        raise ApiError(400, "A batch must be under 10 MiB")
    parts = split_parts(request.headers.get("content-type", ""), request.body)
    if not 1 <= len(parts) <= _MAX_CALLS:
        raise ApiError(400, f"A batch takes 1 to {_MAX_CALLS} calls, not {len(parts)}")
    calls = [_parse(request, message) for _, message in parts]
    boundary = f"batch_{secrets.token_hex(12)}"
    chunks = []
    for (headers, _), call in zip(parts, calls, strict=True):
        chunks.append(f"--{boundary}\r\nContent-Type: application/http\r\n".encode())
        if identifier := headers.get("content-id"):
            chunks.append(f"Content-ID: <response-{identifier.strip('<>')}>\r\n".encode("latin-1"))
        chunks += b"\r\n", _render(_run(state, call)), b"\r\n"
    chunks.append(f"--{boundary}--\r\n".encode())
    content_type = f"multipart/mixed; boundary={boundary}"
    return Reply(200, [("content-type", content_type)], [b"".join(chunks)])


def _parse(outer: Request, message: memoryview) -> Request:
    line, _, rest = bytes(message).lstrip().partition(b"\n")
    try:
        method, target, *_ = line.decode().split()
        url = urlsplit(target)
    except ValueError:
        raise ApiError(400, f"Invalid request line in a batch: {line[:200]!r}") from None
    headers, body = split_headers(memoryview(rest))
    inherited = {name: outer.headers[name] for name in _INHERITED if name in outer.headers}
    query = outer.query | dict(parse_qsl(url.query, keep_blank_values=True))
    return Request(method, url.path, query, inherited | headers, outer.origin, bytes(body))


def _run(state: State, request: Request) -> Reply:
    if not request.path.startswith("/storage/v1/") or request.query.get("alt") == "media":
        error = ApiError(400, "A batch cannot hold uploads or downloads")
    elif reply := Call(state, request).run():
        return reply
    else:
        error = ApiError(503, "Injected fault: a call in a batch has no connection to lose")
    return error_reply(error, xml=False, plain=False)


def _render(reply: Reply) -> bytes:
    body = b"".join(reply.body)
    lines = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Error')}"]
    lines += [f"{name.title()}: {value}" for name, value in reply.headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body
