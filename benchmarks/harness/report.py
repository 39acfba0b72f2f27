"""Judging targets, and showing the figures."""

import importlib.metadata
import os
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness.runner import Result
from benchmarks.harness.workload import Target, Workload

_PACKAGES = {"cisternfs", "gcsfs", "obstore", "pyarrow", "runai-model-streamer", "torch", "pycurl"}


@dataclass(frozen=True)
class Verdict:
    target: Target
    value: float | None
    rival: str | None
    rival_value: float | None
    ratio: float | None
    met: bool | None
    """None if a figure that the target needs is missing."""
    limit: str | None
    limit_value: float | None


def judge(workload: Workload, target: Target, results: Mapping[str, Result]) -> Verdict:
    def figure(name: str | None) -> float | None:
        return results[name].median(target.measure) if name and name in results else None

    value = judged = figure(target.of)
    rival = ratio = None
    if target.against:
        rivals = {name: found for name in target.against if (found := figure(name))}
        # The one that is missing might have been the best.
        if len(rivals) == len(target.against):
            best = min if target.at_least is None else max
            rival = best(rivals, key=rivals.__getitem__)
            ratio = None if value is None else value / rivals[rival]
        judged = ratio
    met = None
    if judged is not None:
        low, high = target.at_least, target.at_most
        met = (low is None or judged >= low) and (high is None or judged <= high)
    limits = (each.name for each in workload.contenders.values() if each.limit)
    limit = next((name for name in limits if figure(name) is not None), None)
    return Verdict(target, value, rival, figure(rival), ratio, met, limit, figure(limit))


def print_workload(
    console: Console, name: str, workload: Workload, results: Mapping[str, Result]
) -> None:
    console.print(f"\n{name}: {workload.summary} (profile {workload.profile.name})", style="bold")
    wanted = dict.fromkeys([*(target.measure for target in workload.targets), *workload.show])
    measures = [m for m in wanted if any(each.median(m) is not None for each in results.values())]
    table = _table("", *measures, "spread", "", text_columns=(0, len(measures) + 2))
    for contender, result in results.items():
        figures = [_number(result.median(measure)) for measure in measures]
        note = "FAILED" if result.error else workload.contenders[contender].note
        table.add_row(contender, *figures, _spread(result, measures), note)
    console.print(table)
    for contender, result in results.items():
        if result.error:
            console.print(f"{contender} failed: {result.error.splitlines()[-1]}", style="red")


def print_verdicts(console: Console, verdicts: Mapping[str, list[Verdict]]) -> None:
    headings = ("workload", "measure", "ours", "against", "ratio", "target", "met", "limit")
    table = _table(*headings, text_columns=(0, 1, 3, 6, 7))
    for name, workload_verdicts in verdicts.items():
        for verdict in workload_verdicts:
            target = verdict.target
            variant = target.of.removeprefix("cisternfs").strip()
            bound = (
                f"<= {target.at_most:g}" if target.at_least is None else f">= {target.at_least:g}"
            )
            table.add_row(
                f"{name} ({variant})" if variant else name,
                target.measure,
                _number(verdict.value),
                _named(verdict.rival, verdict.rival_value) or ", ".join(target.against),
                "" if verdict.ratio is None else f"{verdict.ratio:.2f}x",
                f"{bound}x" if target.against else bound,
                {True: "yes", False: "NO", None: "not measured"}[verdict.met],
                _named(verdict.limit, verdict.limit_value),
            )
    console.print("\nTargets", style="bold")
    console.print(table)


def machine() -> dict[str, Any]:
    installed = {each.name.lower().replace("_", "-"): each for each in _distributions()}
    return {
        "cores": len(os.sched_getaffinity(0)),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: installed[name].version for name in sorted(installed)},
    }


def as_json(
    workload: Workload, results: Mapping[str, Result], verdicts: list[Verdict]
) -> dict[str, Any]:
    contenders = {
        name: {
            "note": workload.contenders[name].note,
            "medians": {key: result.median(key) for sample in result.samples for key in sample},
            **asdict(result),
        }
        for name, result in results.items()
    }
    return {
        "summary": workload.summary,
        "profile": workload.profile.name,
        "contenders": contenders,
        "targets": [asdict(verdict) for verdict in verdicts],
    }


def _distributions() -> list[importlib.metadata.Distribution]:
    return [each for name in _PACKAGES for each in importlib.metadata.distributions(name=name)]


def _table(*headings: str, text_columns: tuple[int, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in text_columns else "right")
    return table


def _spread(result: Result, measures: list[str]) -> str:
    """The range of the first measure that the contender has, as a share of its median."""
    for measure in measures:
        if (median := result.median(measure)) and len(result.samples) > 1:
            values = [sample[measure] for sample in result.samples]
            return f"{(max(values) - min(values)) / median:.0%}"
    return ""


def _named(name: str | None, value: float | None) -> str:
    return f"{name} {_number(value)}" if name else ""


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
