"""Turning the keywords that users give, gcsfs's among them, into the GCS plugin's options."""

import os
from collections.abc import Mapping
from typing import Any

from cisternfs._settings import KEYWORDS, Settings, chosen_values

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
    "append_mode",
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
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").strip()
    if not endpoint and emulator not in ("", "default"):  # The latter is gcsfs's word for none.
        endpoint = emulator
        token = "anon" if token is None else token
    if endpoint:
        options["endpoint_url"] = endpoint.rstrip("/")
    if token is not None:
        options["token"] = token
    _refuse_misspellings(keywords)
    return options


def settings_from_gcsfs(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that gcsfs's own keywords stand for."""
    settings = {}
    ages = [keywords.get("cache_timeout"), keywords.get("listings_expiry_time")]
    ages.append(None if keywords.get("use_listings_cache", True) else 0)
    if given := [max(age, 0) for age in ages if age is not None]:
        # They only shorten it: in gcsfs they cover listings alone, but here also file versions.
        usual = chosen_values(keywords).get("stat_cache_max_age", Settings.stat_cache_max_age)
        if min(given) < usual:
            settings["stat_cache_max_age"] = min(given)
    timeout = keywords.get("requests_timeout")
    for field, kind in (("sock_connect", "connection"), ("sock_read", "idle")):
        if (seconds := getattr(timeout, field, None)) is not None:  # Of aiohttp's ClientTimeout.
            settings[f"request_{kind}_timeout_secs"] = seconds
    if (timeout := getattr(timeout, "total", timeout)) is not None:
        for kind in ("metadata", "read", "write"):
            settings[f"{kind}_request_timeout_secs"] = timeout
    return {name: value for name, value in settings.items() if keywords.get(name) is None}


def tuning_options(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _FROM_SETTINGS}
    return {name: value for name, value in values.items() if value is not None}


def _refuse_misspellings(keywords: Mapping[str, Any]) -> None:
    """Libraries pass keywords meant for other filesystems, so only near misses are errors."""
    known = [*KEYWORDS, *_DEFAULTS, "token", "endpoint_url", "version_aware"]
    unknown = [name for name in keywords if name not in known]
    if unknown:
        import difflib

        for name in unknown:
            if close := difflib.get_close_matches(name.lower(), known, 1, 0.85):
                raise TypeError(f"unknown option {name!r}: did you mean {close[0]!r}?")
