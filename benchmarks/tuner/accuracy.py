"""Record a job, tune it, and compare the advice with real runs."""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks import Store
from benchmarks.harness.workload import MIB
from benchmarks.server.control import Server
from benchmarks.server.profile import Profile
from benchmarks.tuner.jobs import Job, Real, run, warm_up

_REPEAT = 3
_FINALISTS = 2


def check(name: str, job: Job, store: Store, network: Profile, with_grid: bool) -> bool:
    """Print the job's figures, and return whether they are within the bounds."""
    names = job.prepare(store)
    with contextlib.closing(Server(store.entries)) as server:
        warm_up(server)
        run(job, names, server, job.start_env)  # The first touch of idle memory is slow.
        server.shape(network)

        def real(env: Mapping[str, str], limit_seconds: float = 100) -> Real | None:
            with tempfile.TemporaryDirectory(dir=store.folder) as empty:
                tier = {"GCS_READ_CACHE_DIR": empty} if env.get("GCS_READ_CACHE_DIR") else {}
                return run(job, names, server, {**env, **tier}, limit_seconds)

        def median(env: Mapping[str, str]) -> Real:
            runs: list[Any] = [real(env) for _ in range(_REPEAT)]
            return Real(*map(statistics.median, zip(*runs, strict=True)))

        with tempfile.TemporaryDirectory() as folder:
            recorded = real({**job.start_env, "GCS_READ_CACHE_TRACE": folder})
            advice = _tune(folder, job)
        assert recorded is not None
        recommended = median(advice["recommended"]["env"])
        print(f"{name}: {job.summary}, with {job.memory_mib} MiB a process")
        print(f"  advice       {_brief(advice['recommended']['env'])}")
        passed = _compare("recorded", advice["current"], recorded)
        passed &= _compare("recommended", advice["recommended"], recommended)
        if with_grid:
            # A run that takes much longer than the recommendation cannot be the best.
            grid = [(real(env, 1.3 * recommended.seconds + 0.1), env) for env in _grid(job)]
            finished = sorted((each for each in grid if each[0]), key=lambda each: each[0] or ())
            # The fastest of many single runs is partly luck, so the first few are run again.
            finalists = [(median(env).seconds, _brief(env)) for _, env in finished[:_FINALISTS]]
            seconds, settings = min(finalists, default=(1.3 * recommended.seconds, "all stopped"))
            excess = recommended.seconds / seconds - 1
            print(f"  best of {len(grid)}   {seconds:.3f} s ({excess:+.1%}): {settings}")
            passed &= excess <= 0.1
    return passed


def _tune(folder: str, job: Job) -> Any:
    budget = ["--memory", f"{job.memory_mib * job.processes}M", "--disk", f"{job.disk_mib}M"]
    command = [sys.executable, "-m", "cisternfs", "tune", folder, "--json", *budget]
    return json.loads(subprocess.check_output(command))


def _grid(job: Job) -> Iterator[dict[str, str]]:
    """Ways to spend the whole budget."""
    aheads = (0, job.memory_mib // 8, job.memory_mib // 2)
    tiers = [{}]
    if job.disk_mib:
        tiers.append({"GCS_READ_CACHE_DIR": "new", "GCS_READ_CACHE_DISK_SIZE_MB": job.disk_mib})
    for block, ahead, policy, tier in itertools.product(
        (0.0625, 1, 4, 16), aheads, ("lru", "scan"), tiers
    ):
        env = {
            "GCS_READ_CACHE_BLOCK_SIZE_MB": block,
            "GCS_READ_CACHE_MAX_SIZE_MB": job.memory_mib - ahead,
            "GCS_READ_CACHE_POLICY": policy,
            "GCS_READ_AHEAD_MB": ahead,
        }
        yield {name: str(value) for name, value in (env | tier).items()}


def _compare(label: str, predicted: Mapping[str, float], real: Real) -> bool:
    fetched, waited = predicted["fetched_bytes"], predicted["wait_seconds"]
    byte_error, wait_error = fetched / real.fetched_bytes - 1, waited / real.wait_seconds - 1
    print(
        f"  {label:<12} {real.seconds:.3f} s; fetched {real.fetched_bytes / MIB:.1f} MiB,"
        f" predicted {fetched / MIB:.1f} ({byte_error:+.1%}); waited {real.wait_seconds:.3f} s,"
        f" predicted {waited:.3f} ({wait_error:+.1%})"
    )
    return abs(byte_error) <= 0.05 and abs(wait_error) <= 0.25


def _brief(env: Mapping[str, str]) -> str:
    short = (name.removeprefix("GCS_").removeprefix("READ_CACHE_").lower() for name in env)
    return " ".join(f"{name}={value}" for name, value in zip(short, env.values(), strict=True))
