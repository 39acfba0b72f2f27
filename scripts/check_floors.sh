#!/usr/bin/env bash
# Runs the tests with every dependency at the oldest version that pyproject.toml allows.
# Arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")/.."
venv=${VENV:-.venv-floors}
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" - >"$venv/floors.txt" <<'PYTHON'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
PYTHON
"$venv/bin/pip" install --quiet 'pip>=25.1'
"$venv/bin/pip" install --quiet --constraint "$venv/floors.txt" --editable . --group test
"$venv/bin/pytest" -n auto --maxprocesses 8 --dist loadfile "$@"
