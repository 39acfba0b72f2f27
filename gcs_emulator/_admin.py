"""The routes behind `Emulator`'s methods. They are never counted, shaped, faulted or checked.

Each is a coroutine, so that it runs on the event loop's thread, as the store requires.
"""

import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field

from gcs_emulator._buckets import bucket_fields
from gcs_emulator._content import Content
from gcs_emulator._faults import Rule
from gcs_emulator._gateway import read_body
from gcs_emulator._http import ApiError, Json
from gcs_emulator._resources import OBJECT_FIELDS, bucket_resource, object_fields
from gcs_emulator._routes import OPERATIONS, UPLOAD_OPERATIONS
from gcs_emulator._state import Role, State, Traffic
from gcs_emulator._store import check_object_name, now_micros
from gcs_emulator._switches import Switches

router = APIRouter(prefix="/_emulator")


async def _state(request: Request) -> AsyncIterator[State]:
    state: State = request.app.state.emulator
    query = request.query_params
    with state.store.transaction():
        state.store.refresh(query.get("bucket", ""), query.get("name", ""))
        yield state


async def _origin(request: Request) -> str:
    return str(request.base_url).rstrip("/")


CurrentState = Annotated[State, Depends(_state, scope="function")]
Origin = Annotated[str, Depends(_origin)]


class Shape(BaseModel):
    latency: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Injection(BaseModel):
    operations: list[str]
    instructions: list[str] = Field(min_length=1)
    name: str | None = None
    after: int = Field(default=0, ge=0)
    probability: float | None = Field(default=None, ge=0, le=1)
    seed: int = 0
    forever: bool = False


class Denials(BaseModel):
    operations: list[str] = []
    buckets: list[str] = []


def _json(value: Any) -> Response:
    """Skips FastAPI's validation of the result, which is slow on long lists."""
    return Response(json.dumps(value), media_type="application/json")


def _operations(names: list[str]) -> frozenset[str]:
    if unknown := set(names) - OPERATIONS - {"*"}:
        raise ValueError(f"Unknown operation {min(unknown)!r}. Choose from {sorted(OPERATIONS)}")
    return OPERATIONS if "*" in names else frozenset(names)


@router.post("/buckets")
async def create_bucket(state: CurrentState, origin: Origin, bucket: str, fields: Json) -> Json:
    return bucket_resource(state.store.create_bucket(bucket, bucket_fields(fields)), origin)


@router.post("/objects")
async def put(state: CurrentState, origin: Origin, request: Request, bucket: str) -> Json:
    """The body is a line of JSON with the names and sizes, then all the data."""
    body = await read_body(request.scope, request.receive)
    offset = body.find(b"\n", 0) + 1
    manifest, target = json.loads(body[:offset]), state.store.bucket(bucket)
    if unknown := manifest["fields"].keys() - OBJECT_FIELDS.keys():
        raise ValueError(f"Unknown field {min(unknown)!r}. Choose from {sorted(OBJECT_FIELDS)}")
    if not manifest["finalized"] and not target.zonal:
        raise ValueError(f"Only a zonal bucket has unfinalised objects, and {bucket} is not one")
    fields, view, stored = object_fields(manifest["fields"]), memoryview(body), None
    for name in manifest["sizes"]:
        check_object_name(name)
    for name, size in manifest["sizes"].items():
        data = view[offset : offset + size]
        offset += size
        content = Content([data if size > 1024 else bytes(data)])  # A view weighs 200 bytes.
        stored = state.store.put(
            target,
            name,
            content,
            fields,
            has_md5=state.switches.md5,
            finalized=manifest["finalized"],
        )
    return state.resource(target, stored, origin) if stored else {}


@router.post("/append")
async def append(
    state: CurrentState, origin: Origin, request: Request, bucket: str, name: str, finalize: bool
) -> Json:
    data = await read_body(request.scope, request.receive)
    target = state.store.bucket(bucket)
    stored = target.get(name)
    if stored.finalized:
        raise ValueError(f"{bucket}/{name} is finalised, so it cannot grow")
    stored.listed_size = None if finalize else stored.content.size
    stored.content = Content([*stored.content.pieces(), memoryview(data)])
    stored.finalized = finalize
    stored.updated = now_micros()
    state.store.object_changed(target, stored)
    return state.resource(target, stored, origin)


@router.get("/data")
async def data(
    state: CurrentState, bucket: str, name: str, generation: int | None = None
) -> Response:
    return Response(b"".join(state.store.bucket(bucket).get(name, generation).content.pieces()))


@router.get("/objects")
async def resource(state: CurrentState, origin: Origin, bucket: str, name: str) -> Json:
    target = state.store.bucket(bucket)
    return state.resource(target, target.get(name), origin)


@router.delete("/objects")
async def delete(state: CurrentState, bucket: str, name: str) -> None:
    target = state.store.bucket(bucket)
    state.store.retire(target, target.get(name))


@router.get("/names")
async def names(state: CurrentState, bucket: str) -> Response:
    state.store.refresh(bucket, below=True)
    return _json(list(state.store.bucket(bucket).live))


@router.get("/folders")
async def folders(state: CurrentState, bucket: str) -> Response:
    return _json(list(state.store.bucket(bucket).folders))


@router.get("/uploads")
async def open_uploads(state: CurrentState) -> list[str]:
    starts = [each.start for each in state.sessions.values() if not (each.gone or each.result)]
    starts += [start for start, _ in state.multipart.values()]
    return sorted(f"{start.bucket}/{start.name}" for start in starts)


@router.delete("/uploads")
async def expire_uploads(state: CurrentState) -> None:
    for session in state.sessions.values():
        session.end()


@router.get("/counters")
async def counters(state: CurrentState) -> Response:
    return _json(vars(state.traffic.counters))


@router.get("/log")
async def log(state: CurrentState) -> Response:
    return _json([asdict(entry) for entry in state.traffic.log])


@router.delete("/counters")
async def reset_counters(state: CurrentState) -> None:
    state.traffic = Traffic()


@router.post("/shape")
async def shape(state: CurrentState, shape: Shape) -> None:
    state.latency, state.rate = shape.latency, shape.rate


@router.post("/faults")
async def inject(state: CurrentState, injection: Injection) -> None:
    options = injection.model_dump(exclude={"operations"})
    state.rules.append(Rule(_operations(injection.operations), **options))


@router.delete("/faults")
async def clear_faults(state: CurrentState) -> None:
    state.rules.clear()


@router.post("/tokens")
async def require_token(state: CurrentState, tokens: dict[str, Denials]) -> None:
    roles = {}
    for token, denials in tokens.items():
        denied = _operations(denials.operations)
        if "upload" in denied:
            denied |= UPLOAD_OPERATIONS
        roles[token] = Role(denied, frozenset(denials.buckets))
    state.roles = roles


@router.post("/switches")
async def configure(state: CurrentState, switches: Json) -> None:
    state.switches = Switches(**state.switches.model_dump() | switches)


@router.post("/reset")
async def reset(state: CurrentState) -> None:
    state.store.clear()
    state.reset()


async def report_error(_: Request, error: Exception) -> Response:
    status = error.status if isinstance(error, ApiError) else 400
    return Response(str(error), status, media_type="text/plain")
