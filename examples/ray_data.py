"""Sum a column of Parquet files by key, with Ray Data.

    python examples/ray_data.py gs://my-bucket/sales gs://my-bucket/totals shop amount

Ray takes any fsspec filesystem and pickles it for its workers, each of which gets its own cache.
"""

import argparse

import ray

import cisternfs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("source", "target", "key", "column"):
        parser.add_argument(name)
    args = parser.parse_args()

    ray.init(include_dashboard=False)  # Joins the cluster in RAY_ADDRESS, or starts a local one.
    fs = cisternfs.CisternFileSystem()
    table = ray.data.read_parquet(args.source, filesystem=fs).select_columns(
        [args.key, args.column]
    )
    table.groupby(args.key).sum(args.column).write_parquet(args.target, filesystem=fs)


if __name__ == "__main__":
    main()
