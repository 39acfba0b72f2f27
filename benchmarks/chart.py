"""Draw the README's chart: `python -m benchmarks.chart RESULTS.json > docs/speed.svg`."""

import json
import sys
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

_TITLES = {
    "model": "Load a 548 MB model",
    "whole": "Read 1 GiB into memory",
    "busy": "Read over TLS beside a busy Python thread",
    "seq": "Stream with read(256 KiB)",
    "small": "Read 2,000 objects of 110 kB",
    "write": "Write 1 GiB",
}
_COLORS = {"cisternfs": "#1f6feb", "probe": "#d0d7de"}
_LEFT, _BAR, _ROW = 150, 480, 18


def _bars(workload: dict[str, Any]) -> list[tuple[str, float]]:
    """Ours, the two fastest peers, and the limit."""
    rates = {name: each["medians"]["MB/s"] for name, each in workload["contenders"].items()}
    peers = [name for name in rates if not name.startswith(("cisternfs", "probe"))]
    names = ["cisternfs", *sorted(peers, key=rates.__getitem__, reverse=True)[:2], "probe"]
    return [(name, rates[name]) for name in names if name in rates]


def draw(results: dict[str, Any]) -> str:
    parts, y = [], 8
    for name, title in _TITLES.items():
        bars = _bars(results["workloads"][name])
        y += _ROW + 8
        parts.append(f'<text x="12" y="{y - 6}" font-weight="bold">{title}</text>')
        for label, rate in bars:
            width = round(_BAR * rate / max(rate for _, rate in bars))
            color, text = _COLORS.get(label, "#8c959f"), label.replace("probe", "limit (probe)")
            parts += [
                f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(text)}</text>',
                f'<rect x="{_LEFT}" y="{y + 1}" width="{width}" height="14" fill="{color}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y + 12}">{rate:,.0f} MB/s</text>',
            ]
            y += _ROW
    size = f'width="{_LEFT + _BAR + 100}" height="{y + 12}"'
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
