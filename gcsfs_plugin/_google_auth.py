"""Finding and refreshing credentials. Slow to import, so imported on first use."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import google.auth
import google.auth.credentials
import requests
from google.auth import compute_engine, exceptions, iam
from google.auth.transport.requests import Request
from google.oauth2 import credentials as user_account
from google.oauth2 import service_account

from filesystem_api import Code, StatusError
from gcsfs_plugin._options import universe

_TOKEN_URI = "https://oauth2.googleapis.com/token"
_SIGNING_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_TIMEOUT_SECONDS = 30


class _PromptRequest(Request):
    """A subclass rather than a wrapper, since google-auth mounts mutual TLS on its `session`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        keywords.setdefault("timeout", _TIMEOUT_SECONDS)
        return super().__call__(*arguments, **keywords)  # type: ignore[no-untyped-call]


def load_credentials(token: Any, access: str) -> tuple[Any, str | None]:
    """Return the credentials that `token` stands for, and their project if they have one."""
    scopes = [f"https://www.googleapis.com/auth/devstorage.{access}"]
    try:
        if token == "google_default":
            return google.auth.default(scopes=scopes)
        if token == "cloud":
            return compute_engine.Credentials(), None
        if isinstance(token, Mapping):
            return _from_key(dict(token), scopes)
    except exceptions.DefaultCredentialsError as error:
        if token != "google_default":
            raise StatusError(Code.UNAUTHENTICATED, f"the key is not usable: {error}") from None
        variable = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        raise StatusError(
            Code.UNAUTHENTICATED,
            "no credentials were found. Tried GOOGLE_APPLICATION_CREDENTIALS"
            f" ({variable or 'not set'}), gcloud's application-default file and the metadata"
            " server. Run `gcloud auth application-default login`, or pass token='anon' for"
            f" public data. google-auth said: {error.args[0] if error.args else error}",
        ) from None
    except (exceptions.GoogleAuthError, ValueError, TypeError) as error:
        raise StatusError(Code.UNAUTHENTICATED, f"the key is not usable: {error}") from None
    scoped = google.auth.credentials.with_scopes_if_required(token, scopes)
    return scoped, getattr(token, "project_id", None)


def check_universe(credentials: Any) -> None:
    """Refuse to send one cloud's token to another."""
    try:
        theirs = getattr(credentials, "universe_domain", universe())
    except exceptions.TransportError as error:  # A machine has to ask its metadata server.
        raise StatusError(Code.UNAVAILABLE, f"could not check the credentials: {error}") from None
    if theirs != universe():
        raise StatusError(
            Code.UNAUTHENTICATED,
            f"the credentials are for {theirs}, but the endpoint is in {universe()}:"
            " see GOOGLE_CLOUD_UNIVERSE_DOMAIN",
        )


def refresh(credentials: Any) -> None:
    """Get a new token. UNAVAILABLE: worth another try later."""
    # A session for each refresh, so that a forked child inherits no connection.
    with requests.Session() as session:
        request = _PromptRequest(session)
        # Token servers report some passing faults as refusals, so even those get a second try.
        for last in (False, True):
            try:
                credentials.refresh(request)
                return
            except Exception as error:
                passing = (exceptions.TransportError, ConnectionError, TimeoutError)
                transient = isinstance(error, passing) or isinstance(error.__cause__, passing)
                if transient or getattr(error, "retryable", False):
                    code = Code.UNAVAILABLE
                elif last:
                    code = Code.UNAUTHENTICATED
                else:
                    continue
                cause = error.args[0] if error.args else type(error).__name__
                raise StatusError(code, f"could not refresh the credentials: {cause}") from None


def _from_key(key: dict[str, Any], scopes: list[str]) -> tuple[Any, str | None]:
    kind = key.get("type") or ("service_account" if "private_key" in key else "authorized_user")
    if kind == "service_account":
        account = service_account.Credentials.from_service_account_info(key, scopes=scopes)
        return account, account.project_id
    if kind == "authorized_user":
        if missing := {"refresh_token", "client_id", "client_secret"} - key.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        # No scopes: a user's token can only have those that were granted at sign-in.
        user = user_account.Credentials(
            None,
            refresh_token=key["refresh_token"],
            client_id=key["client_id"],
            client_secret=key["client_secret"],
            token_uri=key.get("token_uri", _TOKEN_URI),
            quota_project_id=key.get("quota_project_id"),
        )
        return user, None
    found: tuple[Any, str | None] = google.auth.load_credentials_from_dict(key, scopes=scopes)
    return found


def signer_of(credentials: Any) -> tuple[str, Callable[[bytes], bytes]]:
    """Return a service account's address and a way to sign as it: by its key, or else by IAM."""
    account = getattr(credentials, "service_account_email", None)
    if not account:
        raise StatusError(
            Code.FAILED_PRECONDITION, "signing a URL needs a service account's credentials"
        )

    def sign(message: bytes) -> bytes:
        try:
            if isinstance(credentials, google.auth.credentials.Signing):
                return bytes(credentials.sign_bytes(message))
            # IAM refuses a token that has only the scopes of storage.
            wider = credentials
            if isinstance(credentials, google.auth.credentials.Scoped):
                wider = credentials.with_scopes([_SIGNING_SCOPE])
            with requests.Session() as session:
                return bytes(iam.Signer(_PromptRequest(session), wider, account).sign(message))
        except exceptions.GoogleAuthError as error:
            raise StatusError(Code.PERMISSION_DENIED, f"could not sign the URL: {error}") from None

    return account, sign
