"""Running one workload: its data, its servers, and its contenders in turn."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.memory import Ballast
from benchmarks.harness.ranks import MeasurementError, Ranks
from benchmarks.harness.run import Run, Timing
from benchmarks.harness.store import WARM_UP, Store
from benchmarks.harness.workload import GIB, MIB, UNSHAPED, Contender, Workload
from benchmarks.server.control import Server
from benchmarks.server.tls import Nginx

# The caller's settings, credentials, certificates and proxies stay away from the contenders.
_HIDDEN = re.compile(r"(?i)(GCS|GCSFS|GOOGLE|CISTERNFS|RUNAI|SSL_CERT)_.*|.*_(CA_BUNDLE|PROXY)")
_PROFILER_START_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    data_folder: Path
    repeat: int = 3
    shrink: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    profiler: str | None = None
    """A command that watches the process `{pid}` until it is interrupted."""


@dataclass
class Result:
    samples: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None

    def median(self, measure: str) -> float | None:
        """None if it was not measured, or if any of the contender's measurements failed."""
        values = [sample[measure] for sample in self.samples if measure in sample]
        return statistics.median(values) if values and not self.error else None


def run_workload(
    name: str,
    workload: Workload,
    contenders: Sequence[Contender],
    options: Options,
    progress: Callable[[str], object] = lambda text: None,
) -> dict[str, Result]:
    """Measure the contenders. What fails is reported in its result, and not tried again."""
    results = {contender.name: Result() for contender in contenders}
    with contextlib.ExitStack() as stack:
        progress(f"{name}: preparing")
        try:
            bench = _Bench(name, workload, options, stack)
        except Exception as error:
            reason = f"Cannot prepare: {type(error).__name__}: {error}"
            return {contender.name: Result(error=reason) for contender in contenders}
        for turn in range(options.repeat):
            # Each round starts with another contender, so that none always goes first.
            first = turn % len(contenders)
            for contender in [*contenders[first:], *contenders[:first]]:
                result = results[contender.name]
                if result.error is None:
                    progress(f"{name}: {contender.name}, {turn + 1} of {options.repeat}")
                    try:
                        result.samples.append(bench.measure(contender))
                    except MeasurementError as error:
                        result.error = str(error)
                    except (OSError, EOFError) as error:
                        result.error = f"The harness or its server failed: {error!r}"
    return results


class _Bench:
    def __init__(
        self, name: str, workload: Workload, options: Options, stack: contextlib.ExitStack
    ) -> None:
        self._name, self._workload, self._options = name, workload, options
        self._store = store = Store(options.data_folder, options.shrink)
        self._data = workload.prepare(store)
        store.fill_page_cache()
        self._folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=store.folder))
        stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._server = stack.enter_context(contextlib.closing(Server(store.entries, store.empty)))
        self._nginx = None
        if any((each.profile or workload.profile).tls for each in workload.contenders.values()):
            self._nginx = Nginx(self._folder, store.entries, self._server.url)
            stack.callback(self._nginx.close)
        self._ballast = Ballast(workload.touch_bytes // options.shrink)
        stack.callback(self._ballast.release)
        self._kept: dict[str, Path] = {}

    def measure(self, contender: Contender) -> dict[str, float]:
        scratch = self._kept.get(contender.name) or Path(tempfile.mkdtemp(dir=self._folder))
        if contender.setup and contender.name not in self._kept:
            self._kept[contender.name] = scratch
            self._execute(contender, "setup", scratch)
        try:
            measures = self._execute(contender, "action", scratch)
        finally:
            if not contender.setup:
                self._server.delete_uploads()
                shutil.rmtree(scratch, ignore_errors=True)
        if not measures:
            raise MeasurementError("The contender timed nothing")
        return measures

    def _execute(self, contender: Contender, role: str, scratch: Path) -> dict[str, float]:
        profile = contender.profile or self._workload.profile
        nginx = self._nginx if profile.tls else None
        endpoint = (nginx or self._server).url
        env = self._environment(endpoint) | ({"SSL_CERT_FILE": str(nginx.ca_file)} if nginx else {})
        env |= contender.env(self._data) if contender.env else {}
        count = contender.processes if role == "action" else 1
        shared = (contender.name, endpoint, self._data, self._store.entries, scratch)
        runs = [Run(*shared, rank, count, self._store.shrink) for rank in range(count)]
        measures: dict[str, float] = {}
        # Warm-ups are shaped too, or a client would learn the wrong latency from them.
        self._server.shape(profile if role == "action" else UNSHAPED)
        foreground = self._options.profiler is not None
        with contextlib.closing(Ranks(self._workload.timeout_seconds, foreground)) as ranks:
            ranks.start([(self._name, role, run) for run in runs], env)
            self._ballast.hold()
            while (event := ranks.gather())[0] == "start":
                self._ballast.hold()
                with self._profiler(ranks.processes[0].pid):
                    self._ballast.release()
                    self._server.take_counters()
                    ranks.proceed()
                    _, timings = ranks.gather()
                    counters = self._server.take_counters()
                ranks.proceed()
                found = _client_measures(timings) | ({} if nginx else self._traffic(counters))
                measures |= {f"{event[1][0]} {key}".strip(): found[key] for key in found}
            ranks.join()
            return measures | ranks.records

    def _environment(self, endpoint: str) -> dict[str, str]:
        inherited = {
            name: value for name, value in os.environ.items() if not _HIDDEN.fullmatch(name)
        }
        # Without these, several clients look for credentials at a cloud metadata address.
        local = {
            "STORAGE_EMULATOR_HOST": endpoint,
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": endpoint,
            "NO_GCE_CHECK": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS": "true",
        }
        return {**inherited, **self._options.env, **local}

    def _traffic(self, counters: Mapping[str, int]) -> dict[str, float]:
        size = sum(entry.size for name, entry in self._store.entries.items() if name != WARM_UP)
        return {
            "requests": counters["requests"],
            "stalled": counters["stalled"],
            "server CPU s": counters["cpu_ns"] / 1e9,
            "MB pulled": counters["bytes_pulled"] / 1e6,
            "MB pushed": counters["bytes_pushed"] / 1e6,
        } | ({"pulled/size": counters["bytes_pulled"] / size} if size else {})

    @contextlib.contextmanager
    def _profiler(self, pid: int) -> Iterator[None]:
        if self._options.profiler is None:
            yield
            return
        command = shlex.split(self._options.profiler.replace("{pid}", str(pid)))
        with subprocess.Popen(command) as profiler:
            try:
                time.sleep(_PROFILER_START_SECONDS)
                if profiler.poll():
                    raise MeasurementError(f"The profiler ended with status {profiler.returncode}")
                yield
            finally:
                profiler.send_signal(signal.SIGINT)


def _client_measures(timings: Sequence[Timing]) -> dict[str, float]:
    seconds = max(each.stop for each in timings) - min(each.start for each in timings)
    measures = {
        "seconds": seconds,
        "peak MiB": max(each.peak_bytes for each in timings) / MIB,
        "extra MiB": max(each.peak_bytes - each.output_bytes for each in timings) / MIB,
    }
    if nbytes := sum(each.nbytes for each in timings):
        measures["MB/s"] = nbytes / 1e6 / seconds
        measures["CPU s/GiB"] = sum(each.cpu_seconds for each in timings) / (nbytes / GIB)
    return measures
