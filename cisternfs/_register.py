"""Taking over a scheme in fsspec."""

import fsspec

from cisternfs._fsspec._gcs import CisternFileSystem


def register() -> None:
    """Make `gs://` and `gcs://` resolve to cisternfs in fsspec."""
    for scheme in ("gs", "gcs"):
        fsspec.register_implementation(scheme, CisternFileSystem, clobber=True)
