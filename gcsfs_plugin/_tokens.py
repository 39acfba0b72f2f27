"""What the `token` option stands for. Loads google-auth only for the kinds that need it."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from filesystem_api import Code, StatusError
from gcsfs_plugin._options import Options

Source = Callable[[], tuple[Any, str | None]] | str | None
"""A way to get google-auth credentials and their project, a fixed bearer token, or anonymity."""

_LARGEST_KEY_FILE_BYTES = 1 << 20


def token_source(options: Options) -> Source:
    """Does no network I/O. No message repeats a value that may be a secret."""
    token = options.token
    if isinstance(token, str):
        token = token.strip() or None
    if token is None:
        token = "google_default" if options.is_google else "anon"
    if isinstance(token, str) and token.lower() in ("anon", "google_default", "cloud"):
        token = token.lower()
        if token == "anon":
            return None
    elif token in ("browser", "cache"):
        raise _invalid(
            f"token={token!r} is not supported: run `gcloud auth application-default login`"
            " and leave token out"
        )
    elif isinstance(token, str | os.PathLike):
        text = _read_if_path(token)
        if not text.startswith("{"):
            return text
        try:
            token = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _invalid(f"the key given as token is not valid JSON: {error}") from None
    elif type(token).__name__ == "AnonymousCredentials":  # google-auth's, which cannot refresh.
        return None
    elif not isinstance(token, Mapping) and not hasattr(token, "refresh"):
        raise _invalid(
            "token must be 'anon', 'google_default', 'cloud', a key file, a dict, google-auth"
            f" credentials or an access token, not {type(token).__name__}"
        )

    def load() -> tuple[Any, str | None]:
        from gcsfs_plugin._google_auth import load_credentials

        return load_credentials(token, options.access)

    return load


def header_line(name: str, value: str) -> bytes:
    if not value.isprintable():
        raise _invalid(f"the value for the {name} header has a line break or control character")
    return f"{name}: {value}".encode()


def _read_if_path(token: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(token)
    if isinstance(token, str) and not os.path.exists(path):
        looks_like_path = token.startswith(("/", "~", ".")) or token.lower().endswith(".json")
        if not looks_like_path:
            return token
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_KEY_FILE_BYTES + 1)
        text = content.decode("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise _invalid(f"cannot read the key file {path!r}: {cause}") from None
    if not text or len(content) > _LARGEST_KEY_FILE_BYTES:
        raise _invalid(f"the key file {path!r} is empty or larger than 1 MiB")
    return text


def _invalid(message: str) -> StatusError:
    return StatusError(Code.INVALID_ARGUMENT, message)
