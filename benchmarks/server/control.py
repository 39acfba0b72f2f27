"""Starting and steering the server's process."""

import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.server.catalog import Entry
from benchmarks.server.profile import Profile

REPOSITORY = Path(__file__).parents[2]


class Server:
    """Serves `entries`, and an empty object for each name in `empty`, until `close`."""

    def __init__(self, entries: Mapping[str, Entry], empty: Sequence[str] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.server"],
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Out of Ctrl-C's reach. It ends when its input closes.
        )
        self.url: str = self._call(entries, empty)

    def shape(self, profile: Profile) -> None:
        self._call("shape", profile)

    def delete_uploads(self) -> None:
        self._call("delete_uploads", None)

    def take_counters(self) -> Counter[str]:
        """Return and zero `requests`, `stalled`, `bytes_pushed`, `bytes_pulled` and `cpu_ns`.

        Only the bytes of objects count as pulled, not those of metadata or listings.
        """
        return Counter(self._call("take_counters", None))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, *message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)
