"""The C half of docs/plugins.md. tests/test_docs.py runs its Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()


def test_c_plugin_builds_and_serves_as_the_page_says(tmp_path):
    (source,) = re.findall(r"^```c\n(.*?)^```$", PAGE, re.M | re.S)
    (commands,) = re.findall(r"^```sh\n(.*?)^```$", PAGE, re.M | re.S)
    (tmp_path / "count.c").write_text(source)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", commands], cwd=tmp_path, env={**os.environ, "PATH": path}, text=True
    )
    assert printed.split() == commands.rpartition("#")[2].split() == list("01234")
