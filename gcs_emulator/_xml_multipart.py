"""The XML API's multipart uploads, whose numbered parts may arrive in any order."""

import base64
import secrets
from itertools import pairwise
from xml.etree import ElementTree

from gcs_emulator._content import Content
from gcs_emulator._http import ApiError, Reply, Request, parse_integer, xml_elements, xml_reply
from gcs_emulator._resources import xml_etag
from gcs_emulator._state import State
from gcs_emulator._store import check_object_name
from gcs_emulator._uploads import check_hashes
from gcs_emulator._writes import publish, refuse_zonal, written_reply

_MAX_PARTS = 10_000
_MIN_PART_BYTES = 5 << 20
_MAX_PART_BYTES = 5 << 30
_PRECONDITIONS = ("x-goog-if-generation-match", "x-goog-if-metageneration-match")


def start(state: State, request: Request) -> Reply:
    refuse_zonal(state.store.bucket(request.bucket), "multipart uploads")
    check_object_name(request.name)
    _drop_preconditions(state, request)
    identifier = secrets.token_urlsafe(24)
    state.multipart[identifier] = request, {}
    values = {"Bucket": request.bucket, "Key": request.name, "UploadId": identifier}
    return xml_reply("InitiateMultipartUploadResult", xml_elements(values), namespaced=True)


def put_part(state: State, request: Request) -> Reply:
    _, parts = _upload(state, request)
    number, part = request.integer("partNumber"), Content([request.data])
    if not number or number > _MAX_PARTS or part.size > _MAX_PART_BYTES:
        raise ApiError(400, f"Parts are numbered from 1 to {_MAX_PARTS} and hold up to 5 GiB")
    check_hashes(request, {}, part)
    parts[number] = part
    hashes = f"crc32c={part.crc32c()},md5={part.md5()}"
    return Reply(200, [("etag", f'"{_etag(part)}"'), ("x-goog-hash", hashes)])


def complete(state: State, request: Request) -> Reply:
    opening, parts = _upload(state, request)
    _drop_preconditions(state, request)
    listed = _listed_parts(request)
    if any(before >= after for (before, _), (after, _) in pairwise(listed)):
        raise ApiError(400, "The parts must be in ascending order", xml_code="InvalidPartOrder")
    for number, etag in listed:
        if number not in parts or _etag(parts[number]) != etag:
            raise ApiError(400, f"No part {number} has that ETag", xml_code="InvalidPart")
    chosen = [parts[number] for number, _ in listed]
    if any(part.size < _MIN_PART_BYTES for part in chosen[:-1]):
        raise ApiError(400, "Only the last part may be under 5 MiB", xml_code="EntityTooSmall")
    bucket, content = state.store.bucket(request.bucket), Content.joined(chosen)
    check_hashes(request, {}, content)
    stored = publish(state, opening, bucket, opening.name, content, opening.document, has_md5=False)
    del state.multipart[request.query["uploadId"]]
    values = {"Bucket": bucket.name, "Key": stored.name, "ETag": xml_etag(stored)}
    reply = xml_reply("CompleteMultipartUploadResult", xml_elements(values), namespaced=True)
    reply.headers += written_reply(state, request, bucket, stored).headers
    return reply


def abort(state: State, request: Request) -> Reply:
    _upload(state, request)
    del state.multipart[request.query["uploadId"]]
    return Reply(204)


def _upload(state: State, request: Request) -> tuple[Request, dict[int, Content]]:
    found = state.multipart.get(request.query["uploadId"])
    if found is None or (found[0].bucket, found[0].name) != (request.bucket, request.name):
        raise ApiError(404, "No such upload", xml_code="NoSuchUpload")
    return found


def _drop_preconditions(state: State, request: Request) -> None:
    given = [request.headers.pop(name) for name in _PRECONDITIONS if name in request.headers]
    if given and state.switches.xml_multipart_preconditions == "refuse":
        raise ApiError(400, "Multipart uploads take no preconditions", xml_code="NotImplemented")


def _listed_parts(request: Request) -> list[tuple[int, str]]:
    try:
        parts = ElementTree.fromstring(bytes(request.body)).findall("{*}Part")
    except ElementTree.ParseError as error:
        raise ApiError(400, f"The body is not XML: {error}", xml_code="MalformedXML") from None
    if not parts:
        raise ApiError(400, "The body lists no parts", xml_code="MalformedXML")
    return [
        (
            parse_integer(part.findtext("{*}PartNumber"), "PartNumber"),
            part.findtext("{*}ETag", "").strip('"'),
        )
        for part in parts
    ]


def _etag(part: Content) -> str:
    return base64.b64decode(part.md5()).hex()
