"""Everything that a running server knows."""

from collections import deque
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache

from gcs_emulator._content import Content
from gcs_emulator._faults import Rule
from gcs_emulator._http import Json, Piece, Reply, Request
from gcs_emulator._records import Counters, LoggedRequest
from gcs_emulator._resources import object_resource
from gcs_emulator._store import Bucket, Store, StoredObject
from gcs_emulator._switches import Switches

LOG_LENGTH = 20_000
_PAGE_CACHE_BYTES = 256 << 20
_WEEK_SECONDS = 7 * 24 * 3600


@dataclass
class Traffic:
    """Replaced at each reset, so that a request still running counts towards the old totals."""

    counters: Counters = field(default_factory=Counters)
    log: deque[LoggedRequest] = field(default_factory=lambda: deque(maxlen=LOG_LENGTH))
    in_progress: int = 0


@dataclass
class Role:
    denied_operations: frozenset[str]
    denied_buckets: frozenset[str]


@dataclass
class Session:
    """An upload of several requests."""

    start: Request
    """The opening request, which names the object and holds the preconditions."""
    document: Json
    pieces: list[Piece] = field(default_factory=list)
    size: int = 0
    result: Reply | None = None
    gone: bool = False

    def end(self) -> None:
        self.gone = True
        self.pieces = []


class State:
    def __init__(self, store: Store, latency: float, rate: float | None) -> None:
        self.store = store
        self._initial_shape = latency, rate
        self.reset()

    def reset(self) -> None:
        """Return everything but the store to how the server started."""
        self.latency, self.rate = self._initial_shape
        self.switches = Switches()
        self.traffic = Traffic()
        self.rules: list[Rule] = []
        self.retry_tests: dict[str, dict[str, Rule]] = {}
        self.roles: dict[str, Role] = {}
        self.sessions: TTLCache[str, Session] = TTLCache(100_000, _WEEK_SECONDS)
        self.multipart = LRUCache[str, tuple[Request, dict[int, Content]]](100_000)
        self.rewrites: TTLCache[str, tuple[object, int, Json]] = TTLCache(100_000, _WEEK_SECONDS)
        self.operations = LRUCache[tuple[str, str], tuple[Json, int]](100_000)
        self.replies: TTLCache[tuple[str, ...], Reply] = TTLCache(100_000, 60)
        self.pages = LRUCache[object, Reply](_PAGE_CACHE_BYTES, lambda page: len(page.body[0]))

    def role(self, request: Request) -> Role | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return self.roles.get(token) if scheme.lower() in ("bearer", "") else None

    def page_limit(self, wanted: int | None) -> int:
        return min(wanted or self.switches.page_size, self.switches.page_size)

    def resource(self, bucket: Bucket, stored: StoredObject, origin: str) -> Json:
        mark = self.switches.mark_unfinalized
        return object_resource(bucket, stored, origin, mark_unfinalized=mark)
