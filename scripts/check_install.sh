#!/usr/bin/env bash
# Installs the last commit from a wheel and from git, each into a clean environment outside the
# checkout that has no compiler and no torch, and uses it there. PYTHON chooses the interpreter.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Besides the environment's own programs, an install sees only these.
mkdir tools
for tool in git uname; do ln -s "$(command -v "$tool")" tools/; done

check() {
    local name=$1 requirement=$2
    echo "== $name"
    "${PYTHON:-python3}" -m venv "$name"
    cp "$root/scripts/installed_checks.py" "test_$name.py"
    (
        export PATH="$work/$name/bin:$work/tools"
        unset PYTHONPATH
        pip install --quiet --disable-pip-version-check "$requirement"
        cisternfs demo
        pip install --quiet --disable-pip-version-check pytest mypy
        pytest --quiet "test_$name.py"
    )
}

git clone --quiet "$root" source
"${PYTHON:-python3}" -m venv builder
builder/bin/pip install --quiet --disable-pip-version-check build
builder/bin/python -m build --outdir dist source >/dev/null  # The wheel is made from the sdist.

check wheel "$(echo "$work"/dist/*.whl)"
check git "git+file://$root"
echo "Both installs work."
