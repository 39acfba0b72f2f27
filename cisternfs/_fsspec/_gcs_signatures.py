"""The fsspec methods whose arguments gcsfs names or orders in its own way."""

from collections.abc import Mapping
from typing import Any

from cisternfs._fsspec._async import AsyncMethodsFileSystem
from cisternfs._fsspec._base import Info


class GcsSignaturesFileSystem(AsyncMethodsFileSystem):
    """`chunksize`, `batchsize` and `concurrency` are accepted, but left to the plugin."""

    def info(self, path: Any, generation: Any = None, **kwargs: Any) -> Info:
        return super().info(path, generation=generation, **kwargs)

    def find(  # type: ignore[override]
        self,
        path: Any,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        versions: bool = False,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        return super().find(path, maxdepth, withdirs, detail, prefix, versions, **kwargs)

    def pipe_file(  # type: ignore[override]
        self,
        path: Any,
        data: Any = None,
        metadata: Mapping[str, str] | None = None,
        consistency: str | None = None,
        content_type: str | None = None,
        fixed_key_metadata: Mapping[str, Any] | None = None,
        chunksize: int | None = None,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        """`data` may also go by fsspec's name for it, `value`."""
        super().pipe_file(
            path,
            kwargs.pop("value", data),
            mode,
            metadata=metadata,
            consistency=consistency,
            content_type=content_type,
            fixed_key_metadata=fixed_key_metadata,
            **kwargs,
        )

    def put_file(  # type: ignore[override]
        self,
        lpath: Any,
        rpath: Any,
        metadata: Mapping[str, str] | None = None,
        consistency: str | None = None,
        content_type: str | None = None,
        chunksize: int | None = None,
        callback: Any = None,
        fixed_key_metadata: Mapping[str, Any] | None = None,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        super().put_file(
            lpath,
            rpath,
            callback,
            mode,
            metadata=metadata,
            consistency=consistency,
            content_type=content_type,
            fixed_key_metadata=fixed_key_metadata,
            **kwargs,
        )

    def cp_file(self, path1: Any, path2: Any, acl: str | None = None, **kwargs: Any) -> None:
        super().cp_file(path1, path2, acl=acl, **kwargs)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().mv(path1, path2, recursive, maxdepth, **kwargs)

    def rm(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        batchsize: int = 100,
        concurrency: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().rm(path, recursive, maxdepth, **kwargs)
