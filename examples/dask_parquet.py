"""Sum a column of Parquet files by key, on a dask.distributed cluster.

    python examples/dask_parquet.py cistern://my-bucket/sales cistern://my-bucket/totals shop amount

Workers find the `cistern://` scheme by its entry point, so they only need cisternfs installed.
"""

import argparse

import dask.dataframe
from dask.distributed import Client

import cisternfs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("source", "target", "key", "column"):
        parser.add_argument(name)
    parser.add_argument("--scheduler", help="a cluster's address; by default, two local workers")
    args = parser.parse_args()

    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(args.scheduler) if args.scheduler else Client(**local) as client:
        table = dask.dataframe.read_parquet(args.source, columns=[args.key, args.column])
        table.groupby(args.key).sum().to_parquet(args.target)
        for worker, stats in client.run(cisternfs.stats).items():
            print(f"{worker} read {stats.get('read_bytes', 0):.0f} bytes")


if __name__ == "__main__":
    main()
