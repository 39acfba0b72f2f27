"""Behaviour that Google does not document, or that a test may want either way."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Switches(BaseModel):
    """Set by `Emulator.configure`. docs/emulator.md describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    hash_on_range: bool = True
    split_hash_header: bool = False
    md5: bool = True
    oversized_suffix_status: Literal[200, 206, 416] = 206
    multiple_ranges_status: Literal[200, 400, 416] = 200
    deleted_precondition_status: Literal[404, 412] = 404
    compressed_types: tuple[str, ...] = ("application/gzip", "application/x-gzip")
    redirect_media: bool = False
    plain_text_errors: bool = False
    page_size: int = Field(default=1000, ge=1)
    repeat_prefixes: bool = False
    unaligned_chunk: Literal["trim", "refuse"] = "trim"
    early_preconditions: bool = False
    xml_multipart_preconditions: Literal["refuse", "ignore"] = "refuse"
    replay_idempotent: bool = True
    write_interval: float = Field(default=0.0, ge=0)
    rewrite_bytes_per_call: int | None = Field(default=None, ge=1)
    rename_polls: int = Field(default=0, ge=0)
    mark_unfinalized: bool = True
    denied_projects: tuple[str, ...] = ()
