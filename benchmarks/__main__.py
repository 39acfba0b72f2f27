"""Run the benchmarks, and print cisternfs beside its peers, its targets and its limits."""

import argparse
import fnmatch
import json
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from benchmarks.harness import report
from benchmarks.harness.runner import Options, run_workload
from benchmarks.harness.workload import Contender, Workload, load_workload, workload_names


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    data = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/cisternfs-benchmarks"
    add("workloads", nargs="*", metavar="WORKLOAD", help="a name, glob or group (see --list)")
    add("--list", action="store_true", help="show the workloads and their contenders")
    add("--only", action="append", metavar="CONTENDER", help="a name or glob; may be repeated")
    add("--targets-only", action="store_true", help="skip contenders that no target names")
    add("--repeat", type=_positive, default=3, metavar="N", help="measurements each (default 3)")
    add("--json", type=_path, metavar="FILE", help="write every measure and sample here")
    add("--data", type=_path, default=data, metavar="FOLDER", help="default: %(default)s")
    add("--shrink", type=_positive, default=1, metavar="N", help="try out on N times less data")
    add(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="give the contenders a variable, such as GCS_MAX_CONNECTIONS=64",
    )
    add(
        "--profile",
        metavar="COMMAND",
        help="run one measurement in the foreground, with COMMAND attached to its timed part, "
        "as in 'py-spy record -o flame.svg -p {pid}' or 'perf record -g -p {pid}'",
    )
    return parser


def _select(patterns: list[str]) -> dict[str, Workload]:
    names = workload_names()
    selected: dict[str, Workload] = {}
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        found = {name: load_workload(name) for name in matches or names}
        found = {name: each for name, each in found.items() if matches or each.group == pattern}
        if not found:
            raise ValueError(f"No workload or group {pattern!r}; there are {', '.join(names)}")
        selected |= found
    return selected


def _contenders(workload: Workload, args: argparse.Namespace) -> list[Contender]:
    judged = {name for target in workload.targets for name in (target.of, *target.against)}
    return [
        contender
        for name, contender in workload.contenders.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in args.only or ["*"])
        and (name in judged or not args.targets_only)
    ]


def _plan(args: argparse.Namespace) -> dict[str, tuple[Workload, list[Contender]]]:
    """Return what to run. Raises ValueError for arguments that cannot work."""
    selected = _select(args.workloads or ["*" if args.list else "default"])
    plan = {name: (each, _contenders(each, args)) for name, each in selected.items()}
    plan = {name: entry for name, entry in plan.items() if entry[1]}
    if not plan:
        known = dict.fromkeys(name for each in selected.values() for name in each.contenders)
        raise ValueError(f"No contender matches; there are {', '.join(known)}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise ValueError(f"Cannot write {args.json}")
    if args.profile is not None:
        if sum(len(contenders) for _, contenders in plan.values()) > 1:
            raise ValueError("--profile takes one workload, and --only with one contender")
        if "{pid}" not in args.profile or not shutil.which(shlex.split(args.profile)[0]):
            raise ValueError("--profile takes an installed command, with {pid} among its arguments")
    return plan


def main() -> int:
    """Return 1 if a contender failed. A missed target is a result, not a failure."""
    parser = _parser()
    args = parser.parse_args()
    try:
        plan = _plan(args)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for name, (workload, contenders) in plan.items():
            print(f"{name} [{workload.group}]: {workload.summary}")
            print(f"    {', '.join(contender.name for contender in contenders)}")
        return 0

    repeat = 1 if args.profile else args.repeat
    options = Options(args.data, repeat, args.shrink, dict(args.set), args.profile)
    width = None if sys.stdout.isatty() else 200
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    document: dict[str, Any] = {"version": 1, **report.machine(), "workloads": {}}
    document |= {"repeat": repeat, "shrink": args.shrink, "variables": options.env}
    console.print(f"{document['cores']} cores, emulated servers, medians of {repeat}")
    if args.shrink > 1 or args.set or args.profile:
        console.print("--shrink, --set and --profile change the figures: this is no standard run")
    verdicts = {}
    failed = False
    for name, (workload, contenders) in plan.items():
        started = time.monotonic()
        results = run_workload(name, workload, contenders, options, _show_progress)
        _show_progress("")
        report.print_workload(console, name, workload, results)
        verdicts[name] = [report.judge(workload, target, results) for target in workload.targets]
        for contender, result in results.items():
            if result.error:
                failed = True
                print(f"--- {name}, {contender}\n{result.error}", file=sys.stderr)
        document["workloads"][name] = report.as_json(workload, results, verdicts[name])
        document["workloads"][name]["wall_seconds"] = time.monotonic() - started
        if args.json:  # After each workload, so that an interrupted run keeps its figures.
            args.json.write_text(json.dumps(document, indent=1) + "\n")
    report.print_verdicts(console, verdicts)
    return int(failed)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    # Unwind on SIGTERM too, so that no server or contender outlives the harness.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
