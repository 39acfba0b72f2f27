"""Turning the keywords that users give, gcsfs's among them, into the GCS plugin's options."""

import os
from collections.abc import Mapping
from typing import Any

from cisternfs._settings import KEYWORDS, Settings

SCHEMES = ("cistern", "gs", "gcs")
# What the default credentials are depends on these.
IDENTITY_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG")

_DEFAULTS = {
    "project": "",
    "access": "full_control",
    "requester_pays": False,
    "default_location": None,
}
_FROM_SETTINGS = (
    "max_connections",
    "write_buffer_bytes",
    "connect_timeout",
    "idle_timeout",
    "metadata_timeout",
    "read_timeout",
    "write_timeout",
    "retry_initial_delay",
    "retry_max_delay",
    "max_retries",
    "retry_deadline",
)


def connection_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return which server to talk to and as whom, leaving out what is at its default."""
    options = {
        name: keywords[name]
        for name, default in _DEFAULTS.items()
        if keywords.get(name) not in (None, default)
    }
    token = keywords.get("token")
    endpoint = (keywords.get("endpoint_url") or "").strip()
    if not endpoint and (endpoint := os.environ.get("STORAGE_EMULATOR_HOST", "").strip()):
        token = "anon" if token is None else token
    if endpoint:
        options["endpoint_url"] = (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip(
            "/"
        )
    if token is not None:
        options["token"] = token
    _refuse_misspellings(keywords)
    return options


def tuning_options(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _FROM_SETTINGS}
    return {name: value for name, value in values.items() if value is not None}


def _refuse_misspellings(keywords: Mapping[str, Any]) -> None:
    """Libraries pass keywords meant for other filesystems, so only near misses are errors."""
    known = [*KEYWORDS, *_DEFAULTS, "token", "endpoint_url"]
    unknown = [name for name in keywords if name not in known]
    if unknown:
        import difflib

        for name in unknown:
            if close := difflib.get_close_matches(name.lower(), known, 1, 0.85):
                raise TypeError(f"unknown option {name!r}: did you mean {close[0]!r}?")
