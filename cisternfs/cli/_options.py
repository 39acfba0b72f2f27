"""Options that every command which reaches a bucket takes."""

from typing import Annotated, Any

import typer

from filesystem_api import split_url

Token = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|anon", help="A key file, or anon. Default: application default credentials."
    ),
]
Endpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="A server other than Google's own.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def storage_options(url: str, token: str | None, endpoint_url: str | None) -> dict[str, Any]:
    """Return the options for one URL: the token is for GCS alone, and local paths take none."""
    from cisternfs._gcs_options import SCHEMES

    scheme = split_url(url.removeprefix("cistern::"))[0]
    given = {
        "token": token if scheme in SCHEMES else None,
        "endpoint_url": None if scheme in ("", "file") else endpoint_url,
    }
    return {name: value for name, value in given.items() if value is not None}
