"""What the workloads of the group `scale` share: each runs at its usual size and at ten times."""

from benchmarks import Target

USUAL, TENFOLD = "cisternfs usual", "cisternfs tenfold"
FACTOR = {USUAL: 1, TENFOLD: 10}
# The default RAM cache and read-ahead, and 64 MiB for threads and connections.
BUDGET_MIB = 512 + 128 + 64


def linear(measure: str) -> Target:
    """No more than ten times the usual, with a fifth to spare."""
    return Target(measure, at_most=12, of=TENFOLD, against=[USUAL])


def within_budget(measure: str) -> Target:
    return Target(measure, at_most=BUDGET_MIB, of=TENFOLD)
