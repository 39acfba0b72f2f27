"""Check the tuner's predictions against real runs, or time it on a long trace."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import Store
from benchmarks.server.profile import Profile
from benchmarks.tuner import accuracy, speed
from benchmarks.tuner.jobs import JOBS


def main() -> int:
    """Return 1 if a figure is out of bounds."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuner", description=__doc__)
    checks = parser.add_subparsers(dest="check", required=True)
    add = checks.add_parser(
        "accuracy", help="predictions and advice against real runs"
    ).add_argument
    data = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cisternfs-benchmarks")
    add("--job", action="append", choices=JOBS, help="may be repeated; default: all")
    add("--rate-mb", type=float, default=50, metavar="MB", help="a connection's; default: 50")
    add("--no-grid", action="store_true", help="only compare predictions")
    add("--data", type=Path, default=data, metavar="FOLDER", help="default: %(default)s")
    add = checks.add_parser("speed", help="time and memory for a generated trace").add_argument
    add("--reads", type=int, default=1_000_000, metavar="N", help="default: %(default)s")
    add("--pattern", action="append", choices=speed.PATTERNS, help="may be repeated; default: all")
    add("--exact", action="store_true", help="also replay it whole, to show the sampling error")
    args = parser.parse_args()
    if args.check == "speed":
        patterns = args.pattern or speed.PATTERNS
        passed = [speed.check(args.reads, pattern, args.exact) for pattern in patterns]
    else:
        folder = args.data.expanduser()
        network = Profile("tuner", latency_seconds=0.04, bytes_per_second=args.rate_mb * 1e6)
        passed = [
            accuracy.check(name, JOBS[name], Store(folder), network, not args.no_grid)
            for name in args.job or JOBS
        ]
    print("All within bounds" if all(passed) else "Not all within bounds")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
