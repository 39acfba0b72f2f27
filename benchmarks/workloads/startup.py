"""A whole short program: starting Python, importing, reading one small object and exiting."""

import subprocess
import sys

from benchmarks import KIB, MIB, Run, Target, Workload, checks

_READ = "(token='anon', endpoint_url=sys.argv[1]).cat_file(sys.argv[2])"
_PROGRAMS = {
    "cisternfs": f"import cisternfs; data = cisternfs.CisternFileSystem{_READ}",
    "gcsfs": f"import gcsfs; data = gcsfs.GCSFileSystem{_READ}",
    "urllib": "import urllib.request as web; data = web.urlopen('/'.join(sys.argv[1:])).read()",
}

workload = Workload(
    "import and first read, in a new interpreter",
    lambda store: store.blob(KIB),
    targets=[Target("seconds", at_most=1, against=["gcsfs"])],
    touch_bytes=256 * MIB,
    show=["requests"],
)


@workload.contender("urllib", limit=True, note="the standard library alone")
@workload.contender("gcsfs", note="without its gRPC extensions")
@workload.contender("cisternfs")
def first_read(run: Run) -> None:
    program = f"import sys; {_PROGRAMS[run.contender]}; sys.stdout.buffer.write(data)"
    command = [sys.executable, "-c", program, run.endpoint, run.key(run.data)]
    # Once untimed, so that everyone's modules are compiled and in the page cache.
    subprocess.run(command, stdout=subprocess.PIPE, check=True)
    with run.timed():
        data = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    checks.same_bytes(run, run.data, data)
