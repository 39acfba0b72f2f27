import json
import re
import subprocess
import sys

import numpy as np
import safetensors.numpy

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from cisternfs.cli import main; main()"


def run(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_demo_loads_cold_then_warm_without_torch():
    done = run("demo")
    assert done.returncode == 0, done.stderr
    assert re.search(r"cold .* s .* MB/s +[1-9]\d* +10\d\.\d MB +[01]%", done.stdout)
    assert re.search(r"warm .* s .* MB/s +[01] +0 bytes +100%", done.stdout)


def test_load_reports_what_the_server_saw(gcs_emulator, gcs_bucket):
    content = safetensors.numpy.save({"a": np.ones(2 << 20, np.float32), "b": np.ones(3)})
    gcs_emulator.put(gcs_bucket, "m.safetensors", content)
    done = run("load", f"gs://{gcs_bucket}/m.safetensors", "--times", "2", "--json")
    cold, warm = json.loads(done.stdout)
    assert (cold["tensors"], cold["tensor_bytes"]) == (2, (8 << 20) + 24)
    assert (cold["network_bytes"], warm["network_bytes"]) == (len(content), 0)
    assert cold["requests"] + warm["requests"] == gcs_emulator.counters().requests
    assert cold["hit_rate"] < 0.2 < warm["hit_rate"] == 1


def test_a_failure_is_one_line_with_the_name_as_text(gcs_bucket):
    done = run("load", f"gs://{gcs_bucket}/\x1b[2Jno.safetensors")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "\\x1b[2Jno.safetensors" in done.stderr
