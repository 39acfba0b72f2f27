"""Questions about single objects, directories and buckets."""

from typing import NamedTuple

from filesystem_api import Code, FileInfo, StatusError
from gcsfs_plugin._client import Client, Operation, Resource
from gcsfs_plugin._errors import HttpError
from gcsfs_plugin._options import Options
from gcsfs_plugin._resources import (
    as_prefix,
    bucket_info,
    bucket_path,
    check_generation,
    directory_info,
    file_info,
    folder_path,
    generation_gone,
    object_path,
    split,
)
from gcsfs_plugin._tasks import Scope

_MOST_REMEMBERED = 4096


class Layout(NamedTuple):
    """What is fixed when a bucket is made."""

    hierarchical: bool = False
    zonal: bool = False


class Store(Client):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.layouts: dict[str, Layout] = {}
        self.part_verdicts: dict[str, tuple[bool, float]] = {}
        """Whether a bucket suits uploads in parts, and until when that holds."""
        self._finalized: dict[tuple[str, str | None], FileInfo] = {}

    def stat(self, path: str, version: str | None) -> FileInfo:
        if not path:
            return FileInfo("", is_directory=True)
        bucket, name = split(path)
        if not name:
            return self._stat_bucket(bucket)
        if version is not None or not name.endswith("/"):
            try:
                return self.stat_object(bucket, name, version)
            except StatusError as error:
                if error.code is not Code.NOT_FOUND:
                    raise
        if self.is_directory(bucket, name):
            return directory_info(bucket, as_prefix(name))
        raise not_found()

    def stat_object(
        self, bucket: str, name: str, version: str | None, scope: Scope | None = None
    ) -> FileInfo:
        resource = self.find_object(bucket, name, version, scope)
        if resource is None:
            raise not_found() if version is None else generation_gone(version)
        return file_info(bucket, resource)

    def find_object(
        self, bucket: str, name: str, version: str | None = None, scope: Scope | None = None
    ) -> Resource | None:
        check_generation(version)
        url = self.url(object_path(bucket, name), {"generation": version})
        reply = Operation(self, scope).call("GET", url, accept=(404,), watched=True)
        if reply.status == 404:
            return None
        resource = reply.json()
        if resource.get("name") != name or version not in (None, str(resource.get("generation"))):
            return None
        return resource

    def is_directory(self, bucket: str, name: str) -> bool:
        """Whether anything lies under `name`, or it has a marker or is a folder."""
        prefix = as_prefix(name)
        try:
            return bool(self.first_names(bucket, prefix, 1)) or self.is_folder(bucket, prefix)
        except HttpError as error:
            # Someone who may read objects but not list them sees no directories.
            refused = self.meaning(error.status) == 403
            if error.status == 404 or (refused and not name.endswith("/")):
                return False
            raise

    def first_names(self, bucket: str, prefix: str, count: int) -> list[str]:
        """At least `count` names of objects that start with `prefix`, if there are that many."""
        names: list[str] = []
        query = {"prefix": prefix, "maxResults": count, "fields": "items(name),nextPageToken"}
        for page in self.pages(bucket_path(bucket) + "/o", query):
            names += [item["name"] for item in page.get("items") or ()]
            if len(names) >= count:
                break
        return names

    def is_folder(self, bucket: str, prefix: str) -> bool:
        if not self.layout(bucket).hierarchical:
            return False
        url = self.url(folder_path(bucket, prefix))
        return Operation(self).call("GET", url, accept=(400, 403, 404)).status == 200

    def folders(self, bucket: str, prefix: str, scope: Scope | None = None) -> list[str]:
        """The folders, at any depth, whose names start with `prefix`. A flat bucket has none."""
        if not self.layout(bucket, scope).hierarchical:
            return []
        # The API takes only whole folders as a prefix.
        query = {"prefix": prefix[: prefix.rfind("/") + 1] or None}
        pages = self.pages(bucket_path(bucket) + "/folders", query, scope)
        try:
            names = [item["name"] for page in pages for item in page.get("items") or ()]
        except HttpError as error:
            if self.meaning(error.status) not in (403, 404):
                raise
            return []
        return [name for name in names if name.startswith(prefix)]

    def layout(self, bucket: str, scope: Scope | None = None) -> Layout:
        """Asked once for each bucket. One that will not say is taken to be flat."""
        if (layout := self.layouts.get(bucket)) is None:
            url = self.url(bucket_path(bucket) + "/storageLayout")
            reply = Operation(self, scope).call("GET", url, accept=(400, 403, 404, 405, 501))
            found = reply.json() if reply.status == 200 else {}
            hierarchical = bool((found.get("hierarchicalNamespace") or {}).get("enabled"))
            layout = Layout(hierarchical, found.get("locationType") == "zone")
            if reply.status != 404:
                self.layouts[bucket] = layout
        return layout

    def stat_zonal(self, path: str, version: str | None, scope: Scope) -> FileInfo:
        """As `stat_object`, remembering the generations that have stopped growing."""
        if (info := self._finalized.get((path, version))) is None:
            info = self.stat_object(*split(path), version, scope)._replace(details=None)
            if not info.growing:
                if len(self._finalized) >= _MOST_REMEMBERED:
                    self._finalized.clear()
                self._finalized[path, info.version] = info
        return info

    def _stat_bucket(self, bucket: str) -> FileInfo:
        try:
            return bucket_info(self.call("GET", bucket_path(bucket)))
        except HttpError as error:
            if self.meaning(error.status) != 403:
                raise
        # The usual roles for objects do not include reading the bucket's own record.
        self.first_names(bucket, "", 1)
        return directory_info(bucket, "")


def not_found() -> StatusError:
    return StatusError(Code.NOT_FOUND, "no such object or directory")
