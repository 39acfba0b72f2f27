"""One column of a Parquet file, read by pyarrow through an fsspec filesystem."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import KIB, MIB, Run, Store, Target, Workload, checks, clients, probe

_COLUMN = 7
_ROW_GROUPS = 8


def prepare(store: Store) -> str:
    rows = store.scaled(2 * MIB)

    def build(folder: Path) -> None:
        import pyarrow.parquet

        values = np.random.default_rng(0).random((16, rows))
        table = pyarrow.table({f"c{index}": column for index, column in enumerate(values)})
        pyarrow.parquet.write_table(
            table,
            folder / "table.parquet",
            row_group_size=max(rows // _ROW_GROUPS, 1),
            use_dictionary=False,
        )

    return store.dataset(f"parquet-16x{rows}", build)[0]


workload = Workload(
    "one column of 16, from 256 MiB of Parquet in 8 row groups",
    prepare,
    targets=[
        Target("seconds", at_most=1, against=["gcsfs"]),
        Target("pulled/size", at_most=0.25),
        Target("seconds", at_most=1, of="cisternfs planned", against=["gcsfs planned"]),
    ],
    touch_bytes=512 * MIB,
    show=["MB pulled", "requests"],
)


@workload.contender("gcsfs planned", note="fsspec.parquet.open_parquet_file")
@workload.contender("cisternfs planned", note="fsspec.parquet.open_parquet_file")
@workload.contender("gcsfs", note="read_table(filesystem=fs)")
@workload.contender("cisternfs", note="read_table(filesystem=fs)")
def read_column(run: Run) -> None:
    from fsspec.implementations.local import LocalFileSystem
    from fsspec.parquet import open_parquet_file
    from pyarrow.parquet import read_table

    columns = [f"c{_COLUMN}"]

    def read(path: str, fs: Any) -> Any:
        if not run.contender.endswith("planned"):
            return read_table(path, columns=columns, filesystem=fs)
        with open_parquet_file(path, fs=fs, columns=columns, engine="pyarrow") as file:
            return read_table(file, columns=columns)

    fs = clients.filesystem(run)
    # First, because it also starts pyarrow's threads and finishes its imports.
    expected = read(str(run.path(run.data)), LocalFileSystem())
    with run.timed():
        table = read(run.key(run.data), fs)
    checks.require(table.equals(expected), "The column differs from the file's")


@workload.contender("probe", limit=True, note="the footer, then all chunks at once, undecoded")
def bare(run: Run) -> None:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(run.path(run.data))
    columns = [metadata.row_group(i).column(_COLUMN) for i in range(metadata.num_row_groups)]
    chunks = {each.data_page_offset: bytearray(each.total_compressed_size) for each in columns}
    footer = {max(run.size(run.data) - 64 * KIB, 0): bytearray(min(run.size(run.data), 64 * KIB))}
    pieces = footer | chunks

    def fetch(client: probe.Client, start: int) -> None:
        client.read_into(run.data, start, pieces[start])

    with run.timed():
        probe.in_parallel(run, fetch, list(footer), 1)
        probe.in_parallel(run, fetch, list(chunks), len(chunks))
    for start, piece in pieces.items():
        checks.same_bytes(run, run.data, piece, start, start + len(piece))
