"""Copying, moving and joining objects on the server."""

import dataclasses
from collections.abc import Sequence
from urllib.parse import quote

from filesystem_api import Code, StatusError
from gcsfs_plugin._client import Operation, Resource
from gcsfs_plugin._deletes import Deletion, delete_object
from gcsfs_plugin._errors import HttpError
from gcsfs_plugin._http import Request
from gcsfs_plugin._parts import Parts
from gcsfs_plugin._publish import (
    MOST_SOURCES,
    compose,
    content_of,
    idempotency_token,
    publish,
    refuse_zonal,
)
from gcsfs_plugin._resources import generation_gone, object_path
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import FIELDS, Target
from gcsfs_plugin._tasks import Scope, map_in_parallel

_WIDTH = 16


def copy(
    store: Store, bucket: str, source: Resource, target: Target, scope: Scope | None = None
) -> None:
    """Copy the generation that `source` describes, with its metadata under `target`'s own."""
    kept = {key: source[key] for key in FIELDS.values() if source.get(key)}
    kept.pop("storageClass", None)
    # Metadata in the request replaces all of the source's; none at all keeps it.
    body = kept | target.fields if target.fields else None
    target = dataclasses.replace(target, fields=kept | target.fields)
    path = f"{object_path(bucket, source['name'])}/rewriteTo"
    path += object_path(target.bucket, target.name)
    query = {
        "sourceGeneration": source["generation"],
        "destinationPredefinedAcl": target.acl,
        "destinationKmsKeyName": target.kms_key_name,
    }
    token = token_generation = None
    latest_generation = target.guard

    def request(operation: Operation, generation: str | None) -> Request:
        nonlocal latest_generation
        # The calls of one rewrite must agree in every parameter.
        latest_generation = token_generation if token else generation
        url = store.url(
            path, {**query, "ifGenerationMatch": latest_generation, "rewriteToken": token}
        )
        return operation.request("POST", url, body)

    try:
        while token := publish(store, target, content_of(source), request, scope).get(
            "rewriteToken"
        ):
            token_generation = latest_generation
    except HttpError as error:
        if error.status == 400:
            refuse_zonal(store, bucket)
        if error.status == 404 and not store.find_object(
            bucket, source["name"], source["generation"]
        ):
            raise generation_gone(source["generation"]) from None
        raise


def move(
    store: Store, bucket: str, source: Resource, target: Target, scope: Scope | None = None
) -> None:
    """Move in one step within a bucket; otherwise copy, then delete."""
    if bucket == target.bucket and _move_atomically(store, source, target, scope):
        return
    copy(store, bucket, source, target, scope)
    deletion = Deletion(bucket, source["name"], if_live=source["generation"])
    try:
        delete_object(store, deletion, Operation(store, scope))
    except HttpError as error:
        if error.status not in (404, 412):  # What has been written there since is not ours to take.
            raise


def _move_atomically(store: Store, source: Resource, target: Target, scope: Scope | None) -> bool:
    """Return false if the server has no such operation."""
    bucket, name = target.bucket, source["name"]
    path = f"{object_path(bucket, name)}/moveTo/o/{quote(target.name, safe='')}"
    query = {"ifSourceGenerationMatch": source["generation"], "ifGenerationMatch": target.guard}
    operation = Operation(store, scope)
    refusals = (400, 404, 405, 412, 501)
    url = store.url(path, query)
    status = operation.call("POST", url, None, (idempotency_token(),), accept=refusals).status
    if status not in (404, 412):
        return status not in refusals
    live = store.find_object(bucket, name, None, scope)
    if live is not None and live["generation"] == source["generation"]:
        if status == 412:
            raise target.conflict()
        return False
    if operation.uncertain:
        moved = store.find_object(bucket, target.name, None, scope)
        if moved is not None and content_of(source).matches(moved):
            return True
    raise generation_gone(source["generation"])


def join(store: Store, target: Target, names: Sequence[str]) -> Resource:
    """Compose any number of the bucket's objects, as they are now, into `target`."""

    def find(name: str, scope: Scope) -> Resource:
        if (resource := store.find_object(target.bucket, name, None, scope)) is None:
            raise StatusError(Code.NOT_FOUND, f"the source {name!r} does not exist")
        return resource

    def join_group(group: list[Resource], _: Scope) -> Resource:
        # A failure is raised once the others have ended, or their parts would outlive the cleaning.
        try:
            return {} if failures else parts.stored(compose(store, parts.new(), group))
        except StatusError as error:
            failures.append(error)
            return {}

    failures: list[StatusError] = []
    parts = Parts(store, target)
    sources = list(map_in_parallel(find, names, _WIDTH))
    try:
        while len(sources) > MOST_SOURCES:
            groups = [sources[i : i + MOST_SOURCES] for i in range(0, len(sources), MOST_SOURCES)]
            sources = list(map_in_parallel(join_group, groups, _WIDTH))
            if failures:
                raise failures[0]
        return compose(store, target, sources)
    finally:
        parts.remove()
