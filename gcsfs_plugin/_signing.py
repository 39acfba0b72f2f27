"""Signed URLs, by version 4 of Google's signing process."""

import hashlib
from collections.abc import Callable, Mapping
from datetime import datetime
from urllib.parse import quote, urlsplit

from filesystem_api import Code, StatusError

_ALGORITHM = "GOOG4-RSA-SHA256"
_LONGEST_SECONDS = 7 * 24 * 3600


def signed_url(
    url: str,
    method: str,
    headers: Mapping[str, str],
    query: Mapping[str, object],
    *,
    now: datetime,
    seconds: int,
    account: str,
    sign: Callable[[bytes], bytes],
) -> str:
    """`url` is encoded and has no query; `now` is in UTC. The user must send `headers` as given."""
    if not 1 <= seconds <= _LONGEST_SECONDS:
        raise StatusError(
            Code.INVALID_ARGUMENT, f"expiration must be from 1 second to 7 days, not {seconds} s"
        )
    parts = urlsplit(url)
    timestamp = now.strftime("%Y%m%dT%H%M%SZ")
    scope = f"{timestamp[:8]}/auto/storage/goog4_request"
    signed = {name.lower(): " ".join(value.split()) for name, value in headers.items()}
    signed = dict(sorted({"host": parts.netloc, **signed}.items()))
    parameters = {
        **query,
        "X-Goog-Algorithm": _ALGORITHM,
        "X-Goog-Credential": f"{account}/{scope}",
        "X-Goog-Date": timestamp,
        "X-Goog-Expires": seconds,
        "X-Goog-SignedHeaders": ";".join(signed),
    }
    pairs = sorted(
        (quote(key, safe=""), quote(str(parameters[key]), safe="")) for key in parameters
    )
    query_text = "&".join(map("=".join, pairs))
    request = (
        method,
        parts.path,
        query_text,
        "".join(f"{name}:{value}\n" for name, value in signed.items()),
        ";".join(signed),
        signed.get("x-goog-content-sha256", "UNSIGNED-PAYLOAD"),
    )
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    signature = sign("\n".join((_ALGORITHM, timestamp, scope, digest)).encode())
    return f"{url}?{query_text}&X-Goog-Signature={signature.hex()}"
