"""The machinery that runs workloads. The package above exports what a workload needs of it."""
