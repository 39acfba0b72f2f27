"""The bridge over s3fs, which lends its client, credentials and retries for S3's own calls."""

from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.asyn import sync
from fsspec.config import apply_config

from cisternfs._bridge._backend import changed, describe
from cisternfs._bridge._writes import WritableBackend
from filesystem_api import Code, FileInfo, ListOptions, StatusError, WriteOptions

_COPY_BYTES = 16 << 20
# The cache limits the requests in flight, and botocore's pool of 10 would hold most of them up.
_CONNECTIONS = 256


def _file(path: str, size: int | str, record: Mapping[str, Any]) -> FileInfo:
    return describe(path, {**record, "type": "file", "size": size})


async def _get(fs: Any, path: str, offset: int, size: int) -> tuple[bytes, FileInfo]:
    bucket, key, version_id = fs.split_path(path)
    query = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + size - 1}"}
    if version_id:
        query["VersionId"] = version_id
    reply = await fs._call_s3("get_object", **query, **fs.req_kw)
    try:
        if not reply.get("ContentRange", "").startswith(f"bytes {offset}-"):
            raise ValueError("the reply is not the range asked for")
        info = _file(path, reply["ContentRange"].rpartition("/")[2], reply)
        return await reply["Body"].read(), info
    finally:
        reply["Body"].close()


class S3(WritableBackend):
    def __init__(self, scheme: str, backend: Any, options: Mapping[str, Any]) -> None:
        options = apply_config(backend, dict(options))
        config = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
        ours = {"config_kwargs": config, "use_listings_cache": False}
        super().__init__(scheme, backend, {**options, **ours})

    def fetch(
        self, path: str, offset: int, size: int, version: str | None
    ) -> tuple[bytes, FileInfo]:
        if size and path.partition("/")[2] and not path.endswith("/"):
            try:
                with self.calling(path) as (fs, _):
                    data, info = sync(fs.loop, _get, fs, path, offset, size)
            except StatusError as status:
                # The general way sorts out a range past the end, and retries a broken body.
                if status.code == Code.NOT_FOUND:
                    raise (status if version is None else changed()) from status.__cause__
                if status.code == Code.PERMISSION_DENIED:
                    raise
            else:
                if version not in (None, info.version):
                    raise changed()
                return data, info
        return super().fetch(path, offset, size, version)

    def find(self, path: str) -> FileInfo | None:
        bucket, _, key = path.partition("/")
        if not key.endswith("/"):
            return super().find(path)
        try:
            page = self._request(path, "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except StatusError as status:
            if status.code != Code.NOT_FOUND:
                raise
            return None
        return FileInfo(path[:-1], is_directory=True) if page.get("Contents") else None

    def list(self, path: str, options: ListOptions) -> Iterator[FileInfo]:
        """A page at a time, where s3fs would gather them all and merge a file with a directory."""
        bucket, _, key = path.partition("/")
        if not bucket:
            yield from super().list(path, options)
            return
        directory = key if not key or key.endswith("/") else key + "/"
        query = {"Bucket": bucket, "Prefix": directory + options.prefix}
        if not options.recursive:
            query["Delimiter"] = "/"
        exists = bool(options.prefix or not key)
        while True:
            page = self._request(path, "list_objects_v2", **query)
            folders = ({"Key": entry["Prefix"]} for entry in page.get("CommonPrefixes", ()))
            for entry in (*page.get("Contents", ()), *folders):
                exists = True
                name = entry["Key"]
                if not name.endswith("/"):
                    yield _file(f"{bucket}/{name}", entry["Size"], entry)
                elif name != directory:
                    yield FileInfo(f"{bucket}/{name[:-1]}", is_directory=True)
            if not page.get("IsTruncated"):
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
        if not exists:
            raise StatusError(Code.NOT_FOUND, "no such directory")

    def copy_file(
        self, source: str, version: str | None, target: str, options: WriteOptions
    ) -> None:
        """Within the store, except with a condition, which s3fs cannot keep for a large object."""
        info = self.stat(source, version)
        if info.is_directory:
            raise StatusError(Code.IS_A_DIRECTORY, "is a directory")
        if version is None and not options.exclusive:
            if source != target:
                with self.calling(source) as (fs, name):
                    fs.cp_file(name, target)
            return
        writer = self.new_writable_file(target, options)
        try:
            for offset in range(0, info.size, _COPY_BYTES):
                writer.append(memoryview(self.fetch(source, offset, _COPY_BYTES, info.version)[0]))
            writer.close()
        finally:
            writer.cleanup()

    def upload(self, local_path: str, path: str, exclusive: bool) -> None:
        with self.calling(path) as (fs, name):
            fs.put_file(local_path, name, mode="create" if exclusive else "overwrite")

    def is_link(self, path: str) -> bool:
        return False

    def make_directory(self, path: str) -> None:
        bucket, _, key = path.partition("/")
        if key:
            self._request(path, "put_object", Bucket=bucket, Key=key + "/")
        else:
            super().make_directory(path)

    def remove_directory(self, path: str) -> None:
        bucket, _, key = path.partition("/")
        if key:
            self._request(path, "delete_object", Bucket=bucket, Key=key + "/")
        else:
            super().remove_directory(path)

    def _request(self, path: str, method: str, **arguments: Any) -> Any:
        with self.calling(path) as (fs, _):
            return fs.call_s3(method, **arguments, **fs.req_kw)
