"""The process of one rank in one measurement. Its argument is its connection to the harness."""

import sys
from multiprocessing.connection import Connection

from benchmarks.harness.workload import load_workload


def main() -> None:
    harness = Connection(int(sys.argv[1]))
    workload, role, run = harness.recv()
    run.harness = harness
    getattr(load_workload(workload).contenders[run.contender], role)(run)
    harness.send(("finished", None))


if __name__ == "__main__":
    main()
