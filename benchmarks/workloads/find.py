"""Listing a dataset. A page holds 1,000 names, and tells nothing of the pages after the next."""

import json

from benchmarks import MIB, Run, Target, Workload, checks, clients, probe
from benchmarks.harness.store import listed_names
from benchmarks.server.catalog import BUCKET

_COUNT = 100_000

workload = Workload(
    "find over 100,000 objects, half in one folder and half in 50",
    lambda store: store.names(store.scaled(_COUNT)),
    targets=[Target("names/s", at_least=2, against=["gcsfs"])],
    touch_bytes=512 * MIB,
    show=["seconds", "peak MiB", "requests"],
)


@workload.contender("gcsfs")
@workload.contender("cisternfs")
def find(run: Run) -> None:
    fs = clients.filesystem(run)
    with run.timed() as timing:
        found = fs.find(run.key(run.data))
    expected = [run.key(name) for name in listed_names(run.scaled(_COUNT))]
    checks.require(found == expected, "The names differ from the bucket's")
    run.record("names/s", len(found) / (timing.stop - timing.start))


@workload.contender("probe", limit=True, note="32 bare sockets that know where each page starts")
def bare(run: Run) -> None:
    names, pages = listed_names(run.scaled(_COUNT)), {}

    def fetch(client: probe.Client, first: str) -> None:
        query = f"prefix={run.data}/&startOffset={first}&fields=items(name)"
        pages[first] = client.call(f"GET /storage/v1/b/{BUCKET}/o?{query}")

    with run.timed() as timing:
        probe.in_parallel(run, fetch, names[::1000], 32)
    found = [item["name"] for first in sorted(pages) for item in json.loads(pages[first])["items"]]
    checks.require(found == names, "The names differ from the bucket's")
    run.record("names/s", len(found) / (timing.stop - timing.start))
