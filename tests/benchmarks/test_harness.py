"""The harness from its command line, on workloads that need no peer and almost no data."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

REPOSITORY = Path(__file__).parents[2]

TRIAL = """
import os
from urllib.request import urlopen

from benchmarks import MIB, Target, Workload, checks

workload = Workload(
    "a trial",
    lambda store: store.blob(1000),
    touch_bytes=MIB,
    targets=[
        Target("pulled/size", at_most=2, of="ranks"),
        Target("MB pulled", at_most=1.5, of="ranks", against=["alone"]),
        Target("MB pulled", at_most=9, of="ranks", against=["alone", "wrong"]),
    ],
)

def read(run, phase=""):
    with run.timed(1000, phase=phase), urlopen(f"{run.endpoint}/{run.key(run.data)}") as reply:
        return reply.read()

@workload.contender("wrong")
def wrong(run):
    checks.same_bytes(run, run.data, read(run)[::-1])

@workload.contender("crashes", processes=2)
def crashes(run):
    if run.rank == 1:
        os._exit(3)
    read(run)

@workload.contender("ranks", processes=2)
def ranks(run):
    checks.same_bytes(run, run.data, read(run))
    run.record("last rank", int(os.environ["RANK"]))

@workload.contender("alone", setup=lambda run: (run.scratch / "pid").write_text(str(os.getpid())))
def alone(run):
    read(run)
    with run.timed(phase="allocating"):
        bytes(range(256)) * (MIB // 8)
    run.record("same process", (run.scratch / "pid").read_text() == str(os.getpid()))
    run.record("sees settings", "GCS_MAX_CONNECTIONS" in os.environ)
"""


def bench(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--data", folder, *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


def test_measures_are_combined_judged_and_outlast_failing_contenders(tmp_path, monkeypatch):
    # A copy of the package, so that the trial can be dropped among its workloads.
    (tmp_path / "benchmarks/workloads").mkdir(parents=True)
    for source in (REPOSITORY / "benchmarks").iterdir():
        if source.name not in ("workloads", "__pycache__"):
            (tmp_path / "benchmarks" / source.name).symlink_to(source)
    (tmp_path / "benchmarks/workloads/trial.py").write_text(TRIAL)
    monkeypatch.setenv("GCS_MAX_CONNECTIONS", "1")

    command = [sys.executable, "-m", "benchmarks", "--data=data", "--repeat=1", "--json=out.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1, done.stderr
    trial = json.loads((tmp_path / "out.json").read_text())["workloads"]["trial"]
    wrong, crashes, ranks, alone = trial["contenders"].values()
    assert "wrong bytes" in wrong["error"].splitlines()[-1]
    assert crashes["error"].endswith("status 3")
    assert (ranks["medians"]["requests"], ranks["medians"]["last rank"]) == (2, 1)
    assert ranks["medians"]["seconds"] >= 0.04
    assert ranks["medians"]["MB/s"] == pytest.approx(0.002 / ranks["medians"]["seconds"])
    assert alone["medians"]["allocating requests"] == 0
    assert 24 < alone["medians"]["allocating peak MiB"] < 40
    assert (alone["medians"]["same process"], alone["medians"]["sees settings"]) == (0, 0)
    verdicts = [(each["ratio"], each["met"]) for each in trial["targets"]]
    assert verdicts == [(None, True), (2, False), (None, None)]
    assert "FAILED" in done.stdout and "2.00x" in done.stdout
    assert not list(tmp_path.glob("data/*/scratch-*"))


def test_a_real_workload_runs_at_a_tiny_size(tmp_path):
    arguments = ["whole", "--only=cisternfs", "--only=probe", "--shrink=1024", "--repeat=1"]
    done = bench(tmp_path, *arguments, "--json", tmp_path / "out.json")

    assert done.returncode == 0, done.stderr
    contenders = json.loads((tmp_path / "out.json").read_text())["workloads"]["whole"]["contenders"]
    pulled = {name: each["medians"]["pulled/size"] for name, each in contenders.items()}
    assert pulled == {"cisternfs": 1, "probe": 1}


def test_an_unknown_workload_is_refused_with_the_choices(tmp_path):
    done = bench(tmp_path, "hole")

    assert done.returncode == 2
    assert "'hole'" in done.stderr and "whole" in done.stderr


def test_every_target_names_contenders_that_exist():
    from benchmarks.harness.workload import load_workload, workload_names

    for workload in map(load_workload, workload_names()):
        named = {name for target in workload.targets for name in (target.of, *target.against)}
        assert named and named <= workload.contenders.keys(), workload.summary
