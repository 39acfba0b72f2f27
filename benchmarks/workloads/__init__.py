"""One file for each workload. The package above says how to add one."""
