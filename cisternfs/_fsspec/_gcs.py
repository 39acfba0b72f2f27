"""The class behind `cistern://`, with gcsfs's arguments and records."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from cisternfs._engine import engine_for
from cisternfs._fsspec._base import Info
from cisternfs._fsspec._reading import ReadingFileSystem
from cisternfs._fsspec._schemes import Chainable
from cisternfs._gcs_options import SCHEMES
from filesystem_api import FileInfo


class CisternFileSystem(ReadingFileSystem, Chainable):
    """Google Cloud Storage through the block cache. docs/settings.md lists the keywords."""

    protocol = SCHEMES
    blocksize = 5 << 20

    def __init__(
        self,
        project: str = "",
        access: str = "full_control",
        token: Any = None,
        block_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = {"project": project, "access": access, "token": token, **kwargs}
        super().__init__(engine_for("gs", options), kwargs)
        self.blocksize = block_size or self.blocksize

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped.lstrip("/") if isinstance(stripped, str) else stripped

    def _locate(self, path: Any, options: Mapping[str, Any]) -> tuple[str, str | None]:
        generation = options.get("generation")
        return self._strip_protocol(path), str(generation) if generation else None

    def _describe(self, info: FileInfo) -> Info:
        described = {**(info.details or {}), "name": info.path, "size": info.size}
        if info.is_directory:
            described.setdefault("bucket", info.path.partition("/")[0])
            described.setdefault("storageClass", "DIRECTORY")
            return described | {"type": "directory"}
        described["type"] = "file"
        for key, field in (("mtime", "updated"), ("ctime", "timeCreated")):
            if field in described:
                described[key] = datetime.fromisoformat(described[field])
        return described
