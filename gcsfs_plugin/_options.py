"""The options of one instance, checked."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self
from urllib.parse import urlsplit

from filesystem_api import Code, StatusError

_WORDS = {
    "access": ("read_only", "read_write", "full_control"),
    "append_mode": ("compose", "replace"),
}


@dataclass(frozen=True)
class Options:
    """Times are in seconds. A timeout of 0 is no limit."""

    endpoint_url: str = ""
    token: Any = field(default=None, repr=False)
    project: str | None = None
    access: str = "full_control"
    requester_pays: bool | str = False
    default_location: str | None = None
    max_connections: int = 128
    connect_timeout: float = 20.0
    idle_timeout: float = 60.0
    metadata_timeout: float = 120.0
    read_timeout: float = 3600.0
    write_timeout: float = 3600.0
    retry_deadline: float = 120.0
    retry_initial_delay: float = 0.1
    retry_max_delay: float = 15.0
    max_retries: int = 15
    write_buffer_bytes: int = 128 << 20
    append_mode: str = "compose"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check `given`, in which `None` stands for the default."""
        types = {option.name: option.type for option in fields(cls)}
        if unknown := sorted(given.keys() - types.keys()):
            raise _invalid(f"unknown option {unknown[0]!r}; the options are {', '.join(types)}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, value in values.items():
            if types[name] in (int, float):
                least = 1 if name == "max_connections" else 0
                if not isinstance(value, int | float) or not least <= value < math.inf:
                    raise _invalid(f"{name} must be a number, {least} or more, not {value!r}")
                values[name] = int(value) if types[name] is int else value
            elif name in _WORDS and value not in _WORDS[name]:
                raise _invalid(f"{name} must be one of {', '.join(_WORDS[name])}, not {value!r}")
        values["endpoint_url"] = _endpoint(values.get("endpoint_url", ""))
        return cls(**values)

    @property
    def is_google(self) -> bool:
        """Whether the endpoint is the real service, by its public or a private name."""
        return (urlsplit(self.endpoint_url).hostname or "").endswith("." + universe())


def universe() -> str:
    return os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN", "").strip() or "googleapis.com"


def _endpoint(text: str) -> str:
    url = text.strip() or f"https://storage.{universe()}"
    if "://" not in url:
        is_google = url.lower().partition("/")[0].partition(":")[0].endswith("." + universe())
        url = ("https://" if is_google else "http://") + url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment or not url.isprintable() or " " in url:
        raise _invalid(f"endpoint_url must look like http://host:port, not {text!r}")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/storage/v1')}"


def _invalid(message: str) -> StatusError:
    return StatusError(Code.INVALID_ARGUMENT, message)
