"""Copy the rows of Parquet files whose column reaches a value, with Ray Data.

    python examples/ray_data.py gs://my-bucket/sales gs://my-bucket/large amount 1000

Ray takes any fsspec filesystem and pickles it for its workers, each of which gets its own cache.
"""

import argparse

import ray
from ray.data.expressions import col

import cisternfs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("source", "target", "column"):
        parser.add_argument(name)
    parser.add_argument("least", type=float)
    args = parser.parse_args()

    ray.init(include_dashboard=False)  # Joins the cluster in RAY_ADDRESS, or starts a local one.
    fs = cisternfs.CisternFileSystem()
    table = ray.data.read_parquet(args.source, filesystem=fs)
    table.filter(expr=col(args.column) >= args.least).write_parquet(args.target, filesystem=fs)


if __name__ == "__main__":
    main()
