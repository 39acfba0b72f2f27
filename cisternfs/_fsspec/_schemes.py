"""fsspec classes for schemes other than GCS's, and the chained URL `cistern::s3://bucket/key`."""

import functools
from typing import Any

from fsspec.implementations.chained import ChainedFileSystem

from cisternfs._engine import engine_for
from cisternfs._fsspec._reading import ReadingFileSystem
from cisternfs._gcs_options import SCHEMES

# fsspec's options for any filesystem. The engine's settings take their place.
_FSSPEC_OPTIONS = ("use_listings_cache", "listings_expiry_time", "max_paths")


class SchemeFileSystem(ReadingFileSystem):
    """A plugin through the block cache. Keywords are settings, or else the plugin's options."""

    def __init__(self, **kwargs: Any) -> None:
        options = {name: kwargs[name] for name in kwargs if name not in _FSSPEC_OPTIONS}
        super().__init__(engine_for(self.protocol, options), kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # The class is made at run time, so pickle could not find it by name.
        return _instance, (self.protocol, self.storage_options)


@functools.cache
def class_for(scheme: str) -> Any:
    """Return our fsspec class for a scheme."""
    if scheme in SCHEMES:
        from cisternfs._fsspec._gcs import CisternFileSystem

        return CisternFileSystem
    attributes = {"protocol": scheme, "__module__": __name__}
    return type(SchemeFileSystem.__name__, (SchemeFileSystem,), attributes)


def _instance(scheme: str, options: dict[str, Any]) -> Any:
    return class_for(scheme)(**options)


class _Chaining(type(ChainedFileSystem)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        scheme = kwargs.pop("target_protocol", None)
        if scheme is None:
            return super().__call__(*args, **kwargs)
        kwargs.pop("fo", None)  # The path, which fsspec also gives to each call.
        options = kwargs.pop("target_options", None) or {}
        return _instance(scheme, options | kwargs)


class Chainable(ChainedFileSystem, metaclass=_Chaining):  # type: ignore[misc]
    """As a link of a chained URL, a subclass gives our filesystem for the next link instead."""

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        # Otherwise fsspec takes an empty path for that of a next link, and makes it None.
        return {"target_protocol": None} if path in ("gs://", "gcs://") else {}
