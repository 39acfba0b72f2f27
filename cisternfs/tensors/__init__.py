"""Loading and saving checkpoints. docs/tensors.md is the guide.

A load goes through these modules in turn: `_sources` finds the files and the format modules turn
their headers into entries, `_plan` chooses what to read, `_batches` cuts that into byte ranges,
`_pipeline` downloads them, and `_placement` puts them into tensors.
"""

from cisternfs.tensors._into import IncompatibleKeys, load_into
from cisternfs.tensors._load import iter_tensors, load_tensors
from cisternfs.tensors._open import Checkpoint, StoredTensor, open_tensors
from cisternfs.tensors._save import save_tensors

__all__ = [
    "Checkpoint",
    "IncompatibleKeys",
    "StoredTensor",
    "iter_tensors",
    "load_into",
    "load_tensors",
    "open_tensors",
    "save_tensors",
]
