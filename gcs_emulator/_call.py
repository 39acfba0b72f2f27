"""One API call, from a parsed request to its reply, apart from the connection that carries it."""

from dataclasses import replace

from gcs_emulator import _uploads
from gcs_emulator._access import authorize
from gcs_emulator._content import Content
from gcs_emulator._faults import NO_FAULT, Fault, parse_fault
from gcs_emulator._http import ApiError, Reply, Request, error_reply
from gcs_emulator._records import LoggedRequest
from gcs_emulator._routes import UPLOAD_OPERATIONS, Handler, route
from gcs_emulator._state import State

_SECRETS = frozenset(
    {"authorization", "x-goog-encryption-key", "upload_id", "x-goog-signature", "signature"}
)
_REPLAYED = frozenset({"upload", "delete", "patch", "move", "folder_rename"})
_REDIRECTED = "emulatorRedirected"
_INVERT = bytes(range(255, -1, -1))


class Call:
    """Making one routes, counts and logs the request and picks its fault; `run` serves it."""

    def __init__(self, state: State, request: Request, handler: Handler | None = None) -> None:
        self._state = state
        self._request = request
        self._refusal: ApiError | None = None
        try:
            self._handler = handler or route(state, request)
            if request.operation in UPLOAD_OPERATIONS:
                _uploads.unpack(request)
            request.fault = self._take_fault()
        except ApiError as error:
            self._refusal = error
        self.entry = _log_entry(request)
        state.traffic.log.append(self.entry)
        state.traffic.counters.by_operation[request.operation] += 1
        if request.operation == "upload":
            state.traffic.counters.bytes_received += len(request.data)

    def run(self) -> Reply | None:
        """The reply, or None if the connection is to be dropped without one."""
        request = self._request
        try:
            reply = self._run_with_fault()
        except ApiError as error:
            is_media = request.operation == "download" or request.operation in UPLOAD_OPERATIONS
            plain = is_media and self._state.switches.plain_text_errors
            reply = error_reply(error, xml=request.xml, plain=plain)
        self.entry.status = reply.status if reply else None
        return reply

    def _take_fault(self) -> Fault:
        state, request = self._state, self._request
        if _REDIRECTED in request.query:
            return NO_FAULT
        if instruction := request.headers.get("x-goog-emulator-instructions"):
            try:
                return parse_fault(instruction)
            except ValueError as error:
                raise ApiError(400, str(error)) from None
        end, final = len(request.data), request.operation == "upload"
        if final and "upload_id" in request.query:
            first, total = _uploads.chunk_span(request)
            end += first or 0
            final = end == total
        retry_test = state.retry_tests.get(request.headers.get("x-retry-test-id", ""), {})
        for rule in (*retry_test.values(), *state.rules):
            if fault := rule.take(request.operation, request.name, end, final):
                return fault
        return NO_FAULT

    def _run_with_fault(self) -> Reply | None:
        if self._refusal:
            raise self._refusal
        request, fault = self._request, self._request.fault
        if fault.redirect:
            location = request.url(**{_REDIRECTED: "1"})
            raise ApiError(307, "Temporary redirect", headers=[("location", location)], plain=True)
        paging = request.query.keys() & {"pageToken", "continuation-token", "marker"}
        below = request.operation == "list" and not paging
        self._state.store.refresh(request.bucket, request.name, below=below)
        if fault.overwrite or fault.remove:
            with self._state.store.transaction():
                self._interfere()
        is_upload = request.operation == "upload"
        if is_upload and fault.corrupt:
            request.data = b"".join(Content([request.data]).corrupted().pieces())
        is_cut = is_upload and fault.upload_cut(0, 0) is not None
        if not (is_cut or fault.reset or fault.status):
            return self._apply()
        if fault.apply_first or (is_cut and "upload_id" in request.query):
            self._apply()
        if fault.status:
            raise ApiError(fault.status, f"Injected fault: {fault.instruction}")
        return None

    def _apply(self) -> Reply:
        state, request = self._state, self._request
        authorize(state, request)
        token = request.headers.get("x-goog-gcs-idempotency-token")
        replayable = request.operation in _REPLAYED and "upload_id" not in request.query
        if not (token and replayable and state.switches.replay_idempotent):
            return self._handle()
        key = (token, request.method, request.url(), request.name)
        if (reply := state.replies.get(key)) is None:
            reply = state.replies[key] = self._handle()
        return replace(reply)

    def _handle(self) -> Reply:
        with self._state.store.transaction():
            return self._handler(self._state, self._request)

    def _interfere(self) -> None:
        """Act as another client that gets to the object first."""
        store, request = self._state.store, self._request
        bucket = store.bucket(request.bucket)
        old = bucket.find(request.name)
        if request.fault.overwrite:
            data = b"".join(old.content.pieces()).translate(_INVERT) if old else b"overwritten"
            store.put(bucket, request.name, Content([data]), old.fields if old else {})
        elif old:
            store.retire(bucket, old)


def _log_entry(request: Request) -> LoggedRequest:
    query, headers = request.query, request.headers
    pinned = (
        query.get("generation")
        or query.get("ifGenerationMatch")
        or headers.get("x-goog-if-generation-match", "")
    )
    return LoggedRequest(
        request.operation,
        request.bucket,
        request.name,
        range=headers.get("range", headers.get("content-range")),
        generation=int(pinned) if pinned.isdecimal() and len(pinned) < 20 else None,
        method=request.method,
        query={key: value for key, value in query.items() if key.lower() not in _SECRETS},
        headers={key: value for key, value in headers.items() if key not in _SECRETS},
        authorized="authorization" in headers,
        fault=request.fault.instruction,
    )
