"""`group=`, DTensors and memory budgets, in real processes. The scenarios are in four_ranks.py."""

import json
import re
import subprocess
import sys
from pathlib import Path


def test_every_scenario_passes_on_all_four_ranks(subtests):
    script = Path(__file__).with_name("four_ranks.py")
    scenarios = re.findall(r"^def (\w+)\(rank, world\)", script.read_text(), re.MULTILINE)
    assert scenarios
    reports = json.loads(subprocess.check_output([sys.executable, script, *scenarios]))
    for scenario in scenarios:
        with subtests.test(scenario):
            assert reports[scenario] == [""] * 4, "\n".join(reports[scenario])
