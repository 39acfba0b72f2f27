import json
import os
import platform
import shutil
import subprocess
import sys

import pytest

from benchmarks import gil

PROGRAM = """
import hashlib, json, threading, time
from benchmarks.gil import Meter

def in_python():
    while time.thread_time() < 0.1:
        sum(range(1000))

def without_the_gil():
    while time.thread_time() < 0.1:
        hashlib.sha512(data)

def held(work):
    before = meter.total().cpu_seconds
    threads = [threading.Thread(target=work) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return meter.total().cpu_seconds - before

data, meter = bytes(8 << 20), Meter()
print(json.dumps([held(in_python), held(without_the_gil)]))
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="needs glibc and a compiler"
)
def test_the_meter_counts_cpu_time_with_the_gil_and_none_without(tmp_path):
    env = os.environ | {"LD_PRELOAD": str(gil.build(tmp_path))}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env)

    in_python, without_the_gil = json.loads(output)
    assert in_python == pytest.approx(0.2, rel=0.2)
    assert without_the_gil < 0.03
