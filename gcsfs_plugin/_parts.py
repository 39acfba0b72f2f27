"""Temporary objects: whether a bucket suits them, their names, and clearing them away.

One is named `.cisternfs-part-v1-UPLOAD-NUMBER`, at the top of the bucket, where it implies no
directory and where one listing or one lifecycle rule finds them all.
"""

import itertools
import logging
import os
import time
from collections import defaultdict
from typing import Any

from filesystem_api import Code, StatusError
from gcsfs_plugin._client import Operation, Resource
from gcsfs_plugin._deletes import Deletion, delete_objects
from gcsfs_plugin._publish import refuse_zonal, upload
from gcsfs_plugin._resources import PART_PREFIX, bucket_path, object_path, time_ns
from gcsfs_plugin._store import Store
from gcsfs_plugin._target import ABSENT, Target
from gcsfs_plugin._tasks import Scope, map_in_parallel

FREELY_DELETED_CLASSES = ("STANDARD", "MULTI_REGIONAL", "REGIONAL", "DURABLE_REDUCED_AVAILABILITY")
_VERDICT_SECONDS = 600.0
# Whoever waits for the cleaning may just have pressed Ctrl-C.
_CLEANING_SECONDS = 5.0


class Parts:
    """The temporary objects of one upload."""

    def __init__(self, store: Store, target: Target) -> None:
        self._store = store
        self._target = target
        self._prefix = f"{PART_PREFIX}v1-{os.urandom(12).hex()}-"
        self._numbers = itertools.count()
        self._generations: dict[str, str | None] = {}

    def new(self) -> Target:
        """A part that is no more readable, and no less encrypted, than the finished object."""
        name = f"{self._prefix}{next(self._numbers)}"
        self._generations[name] = None
        target = self._target
        return Target(target.bucket, name, {}, target.acl, target.kms_key_name, guard=ABSENT)

    def stored(self, resource: Resource) -> Resource:
        self._generations[resource["name"]] = resource["generation"]
        return resource

    def gone(self, resources: list[Resource]) -> None:
        for resource in resources:
            self._generations.pop(resource["name"], None)

    def remove(self) -> None:
        """Delete all that may exist. A failure is logged: it does not change the upload's fate."""
        bucket, parts, self._generations = self._target.bucket, self._generations, {}
        deletions = [Deletion(bucket, name, parts[name]) for name in list(parts)]
        outcomes = delete_objects(self._store, deletions, _CLEANING_SECONDS)
        if failures := [error for error in outcomes if error and error.code != Code.NOT_FOUND]:
            logging.getLogger("cisternfs").warning(
                "Could not delete %d temporary objects %r: %s",
                len(failures),
                f"gs://{bucket}/{self._prefix}*",
                failures[0].message,
            )


def suits_parts(store: Store, bucket: str) -> bool:
    """Whether we may compose and delete in `bucket`, and deleting early costs nothing."""
    verdict, until = store.part_verdicts.get(bucket, (False, 0.0))
    if time.monotonic() >= until:
        verdict = _investigate(store, bucket)
        store.part_verdicts[bucket] = verdict, time.monotonic() + _VERDICT_SECONDS
    return verdict


def _investigate(store: Store, bucket: str) -> bool:
    reply = Operation(store).call("GET", store.url(bucket_path(bucket)), accept=(400, 403))
    if reply.status == 200 and not _deletes_freely(store, bucket, reply.json()):
        return False
    # Asked about an object that does not exist, GCS answers 404 if the act would be allowed.
    parts = Parts(store, Target(bucket, ""))
    missing = f"{PART_PREFIX}v1-{os.urandom(12).hex()}-missing"
    path = object_path(bucket, missing)
    request = {"sourceObjects": [{"name": missing}], "destination": {"contentType": "text/plain"}}
    questions = [
        ("DELETE", store.url(path), None),
        ("POST", store.url(path + "/compose"), request),
    ]

    def allowed(question: tuple[str, str, Any], scope: Scope) -> bool:
        refusals = (400, 403, 404, 405, 501)
        return Operation(store, scope).call(*question, accept=refusals).status == 404

    if not all(list(map_in_parallel(allowed, questions, len(questions)))):
        return False
    if reply.status == 200:
        return True
    # The usual roles cannot read the bucket's settings, but a new object shows their effects.
    try:
        sample = parts.stored(upload(store, parts.new(), memoryview(b"0")))
    except StatusError as error:
        if error.code not in (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED):
            raise
        return False
    finally:
        parts.remove()
    return _deletes_freely(store, bucket, sample)


def _deletes_freely(store: Store, bucket: str, resource: Resource) -> bool:
    """Judge by the resource of the bucket, or of an object just made in it."""
    if resource.get("storageClass") == "RAPID":
        refuse_zonal(store, bucket)
    held = ("retentionPolicy", "defaultEventBasedHold", "retentionExpirationTime", "eventBasedHold")
    cheap = resource.get("storageClass", "STANDARD") in FREELY_DELETED_CLASSES
    return cheap and not any(resource.get(key) for key in held)


def clear_parts(
    store: Store, bucket: str, older_than: float, dry_run: bool
) -> list[dict[str, Any]]:
    """Delete the parts of every upload that has added none for `older_than` seconds."""
    uploads: defaultdict[str, list[Resource]] = defaultdict(list)
    query = {"prefix": f"{PART_PREFIX}v1-", "versions": True}
    for page in store.pages(bucket_path(bucket) + "/o", query):
        for item in page.get("items") or ():
            uploads[item["name"].rpartition("-")[0]].append(item)
    cutoff_ns = time.time_ns() - older_than * 1e9
    stale = [
        part
        for parts in uploads.values()
        if not older_than or all((time_ns(p.get("timeCreated")) or 0) <= cutoff_ns for p in parts)
        for part in parts
    ]
    if not dry_run:
        deletions = [Deletion(bucket, part["name"], part["generation"]) for part in stale]
        for error in list(delete_objects(store, deletions)):
            if error and error.code != Code.NOT_FOUND:
                raise error
    return [
        {"path": f"{bucket}/{p['name']}", "size": int(p["size"]), "created": p.get("timeCreated")}
        for p in stale
    ]
