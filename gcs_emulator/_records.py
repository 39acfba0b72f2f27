"""What the server reports about the requests it has seen."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    """Totals since the last reset. The `Emulator`'s own calls are never included."""

    requests: int = 0
    """HTTP requests, failed ones too. A batch is one."""
    bytes_sent: int = 0
    """Bytes of object bodies. Metadata, listings and errors are left out."""
    bytes_received: int = 0
    """Bytes of object data in uploads, resent ones too."""
    connections: int = 0
    """Distinct connections that carried those requests."""
    peak_concurrency: int = 0
    """The most requests in progress at one time."""
    by_operation: Counter[str] = field(default_factory=Counter)
    """Requests of each operation, the calls inside batches included."""


@dataclass(slots=True)
class LoggedRequest:
    """One request, or one call inside a batch. Credentials are left out."""

    operation: str
    bucket: str
    name: str
    """The object's name, a listing's prefix, or the source of a copy or move."""
    range: str | None
    """The `Range` header, or an upload's `Content-Range`, as sent."""
    generation: int | None
    """The generation asked for, by `generation` or else `ifGenerationMatch`."""
    method: str
    query: dict[str, str]
    headers: dict[str, str]
    """With names in lower case."""
    authorized: bool
    """Whether the request had an `Authorization` header."""
    status: int | None = None
    """None until a reply starts, and for good if none does."""
    fault: str | None = None
    bytes_sent: int = 0
