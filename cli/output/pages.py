"""One self-contained HTML page of text, tables and Plotly figures. It loads nothing from the network."""

import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from foredraft.cli.output.terminal import fail, printable

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#64748b")
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#1e293b;max-width:1100px;margin:2rem auto;padding:0 1rem}
h1{font-size:1.5rem;margin-bottom:.2rem}h2{font-size:1.1rem;margin:1.8rem 0
.3rem}p,li{color:#475569}p{margin:.3rem 0}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}th{font-weight:600;color:#475569}
td,th{padding:.2rem .7rem;text-align:right;border-bottom:1px solid
#e2e8f0}td:first-child,th:first-child{text-align:left}
pre{background:#f8fafc;padding:.8rem;border-radius:6px;white-space:pre-wrap;overflow-wrap:anywhere}
.accepted{color:#047857}.rejected{color:#dc2626;text-decoration:line-through}.target{color:#1d4ed8;font-weight:600}
"""
# Nothing may load or connect, whatever a value on the page says.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def label(text: object) -> str:
    """For a figure, where Plotly would read tags and `%{...}` in it."""
    return escape(printable(text), quote=False).replace("%{", "%&#123;")


class Page:
    def __init__(self, title: str) -> None:
        self._title = escape(printable(title))
        self._parts = [f"<h1>{self._title}</h1>"]

    def add(self, tag: str, text: str) -> None:
        self._parts.append(f"<{tag}>{escape(printable(text))}</{tag}>")

    def bullets(self, lines: Iterable[str]) -> None:
        self._parts.append(f"<ul>{''.join(f'<li>{escape(printable(line))}</li>' for line in lines)}</ul>")

    def coloured(self, pieces: Iterable[tuple[str, str]]) -> None:
        """(text, class) pieces, run together."""
        spans = (f'<span class="{kind}">{escape(printable(text))}</span>' for text, kind in pieces)
        self._parts.append(f"<pre>{''.join(spans)}</pre>")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        def line(tag: str, cells: Sequence[object]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(printable(cell))}</{tag}>' for cell in cells)}</tr>"

        self._parts.append(f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>")

    def figure(self, traces: Sequence[dict[str, Any]], height: int = 320, **layout: Any) -> None:
        """Text from outside must have gone through `label`."""
        for axis in ("xaxis", "yaxis"):
            layout[axis] = {
                "automargin": True,
                "gridcolor": "#eef2f6",
                "zeroline": False,
                **layout.get(axis, {}),
            }
        defaults = {
            "height": height,
            "colorway": COLOURS,
            "margin": {"t": 30, "r": 20, "b": 40, "l": 50},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        }
        arguments = json.dumps([traces, defaults | layout, {"displayModeBar": False, "responsive": True}])
        safe, name = (
            re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", arguments),
            f"f{len(self._parts)}",
        )
        self._parts.append(f'<div id="{name}"></div><script>Plotly.newPlot("{name}", ...{safe})</script>')

    def save(self, path: Path) -> None:
        from plotly.offline import get_plotlyjs

        head = (
            f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f'<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
            f"<title>{self._title}</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script>"
        )
        try:
            path.write_text(
                f'<!doctype html><html lang="en">{head}<body>{"".join(self._parts)}</body></html>', "utf-8"
            )
        except OSError as error:
            fail(f"cannot write {path}: {error.strerror}")
