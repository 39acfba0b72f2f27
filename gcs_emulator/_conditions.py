"""Preconditions, which the JSON API takes in the query and the XML API in headers."""

from gcs_emulator._http import ApiError, Request
from gcs_emulator._store import StoredObject


def check_preconditions(
    request: Request, stored: StoredObject | None, *, source: bool = False
) -> None:
    """Raise 412 or 304 unless they hold. A missing object has generation 0."""
    parameter, header = ("ifSource", "x-goog-copy-source-if") if source else ("if", "x-goog-if")
    actual = {
        "Generation": stored.generation if stored else 0,
        "Metageneration": stored.metageneration if stored else None,
    }
    for kind, value in actual.items():
        wanted = request.integer(f"{parameter}{kind}Match", f"{header}-{kind.lower()}-match")
        if wanted is not None and wanted != value:
            raise precondition_failed()
    for kind, value in actual.items():
        unwanted = request.integer(f"{parameter}{kind}NotMatch")
        if unwanted is not None and unwanted == value:
            raise ApiError(304, "Not modified")


def check_metageneration(request: Request, actual: int, parameter: str = "if") -> None:
    if request.integer(f"{parameter}MetagenerationMatch") not in (None, actual):
        raise precondition_failed()
    if request.integer(f"{parameter}MetagenerationNotMatch") == actual:
        raise ApiError(304, "Not modified")


def check_etag(request: Request, etag: str) -> None:
    def listed(header: str) -> bool:
        tags = {tag.strip(' "') for tag in request.headers[header].split(",")}
        return "*" in tags or etag.strip('"') in tags

    if "if-match" in request.headers and not listed("if-match"):
        raise precondition_failed()
    if "if-none-match" in request.headers and listed("if-none-match"):
        raise ApiError(304, "Not modified")


def precondition_failed() -> ApiError:
    return ApiError(412, "At least one of the pre-conditions you specified did not hold.")
