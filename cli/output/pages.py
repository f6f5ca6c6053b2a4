"""One self-contained HTML page of text, tables and Plotly figures. It loads nothing from the network."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from foredraft.cli.output.terminal import fail, printable

PlotlyObject = Mapping[str, object]  # a series or an axis, with the keys of Plotly's reference

_SERIES_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#64748b")
_DEFAULT_AXIS = {"automargin": True, "gridcolor": "#eef2f6", "zeroline": False}
_DEFAULT_LAYOUT = {
    "colorway": _SERIES_COLOURS,
    "margin": {"t": 30, "r": 20, "b": 40, "l": 50},
    "font": {"family": "system-ui, sans-serif", "size": 12},
    "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
}
_PLOTLY_CONFIG = {"displayModeBar": False, "responsive": True}

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1e293b }
body { max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: .2rem }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .3rem }
p, li { color: #475569 }
p { margin: .3rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-weight: 600; color: #475569 }
td, th { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e2e8f0 }
td:first-child, th:first-child { text-align: left }
pre { background: #f8fafc; padding: .8rem; border-radius: 6px }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
.accepted { color: #047857 }
.rejected { color: #dc2626; text-decoration: line-through }
.target { color: #1d4ed8; font-weight: 600 }
"""
# Nothing may load or connect, whatever a value on the page says.
_CONTENT_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
# For JSON inside a script element, which a string that holds `</script>` would otherwise end.
_SCRIPT_ESCAPES = str.maketrans({"<": r"\u003c", ">": r"\u003e", "&": r"\u0026"})


def label(text: object) -> str:
    """Escape text for use in a figure, where Plotly would read tags and `%{...}` in it."""
    return escape(printable(text), quote=False).replace("%{", "%&#123;")


class Page:
    """An HTML page that is built from the top down, and then saved. It escapes the text that it is given."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts = [_element("h1", title)]

    def add(self, tag: str, text: str) -> None:
        """Add an element that holds only text, such as `h2`, `p` or `pre`."""
        self._parts.append(_element(tag, text))

    def bullets(self, lines: Iterable[str]) -> None:
        """Add a bulleted list."""
        items = "".join(_element("li", line) for line in lines)
        self._parts.append(f"<ul>{items}</ul>")

    def coloured(self, pieces: Iterable[tuple[str, str]]) -> None:
        """Add a block of text from (text, CSS class) pieces, run together."""
        spans = "".join(f'<span class="{css_class}">{_escaped(text)}</span>' for text, css_class in pieces)
        self._parts.append(f"<pre>{spans}</pre>")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table whose first column is text, and whose others are figures."""
        head = _table_row("th", headings)
        body = "".join(_table_row("td", row) for row in rows)
        self._parts.append(f"<table>{head}{body}</table>")

    def figure(
        self,
        traces: Sequence[PlotlyObject],
        height: int = 320,
        *,
        xaxis: PlotlyObject | None = None,
        yaxis: PlotlyObject | None = None,
        **layout: object,
    ) -> None:
        """Add a Plotly figure. `traces` is Plotly's word for its series, and the keywords are its layout.

        The page cannot tell which of their strings come from outside, so the caller passes those through
        `label`.
        """
        full_layout = {
            "height": height,
            **_DEFAULT_LAYOUT,
            **layout,
            "xaxis": {**_DEFAULT_AXIS, **(xaxis or {})},
            "yaxis": {**_DEFAULT_AXIS, **(yaxis or {})},
        }
        arguments = json.dumps([traces, full_layout, _PLOTLY_CONFIG]).translate(_SCRIPT_ESCAPES)
        element_id = f"f{len(self._parts)}"
        script = f'Plotly.newPlot("{element_id}", ...{arguments})'
        self._parts.append(f'<div id="{element_id}"></div><script>{script}</script>')

    def save(self, path: Path) -> None:
        """Write the page, with Plotly's script inside it, or end the command with the reason."""
        from plotly.offline import get_plotlyjs

        head = (
            '<meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">'
            '<meta name="viewport" content="width=device-width">'
            '<link rel="icon" href="data:,">'
            f"{_element('title', self._title)}"
            f"<style>{_STYLE}</style>"
            f"<script>{get_plotlyjs()}</script>"
        )
        body = "".join(self._parts)
        page = f'<!doctype html><html lang="en">{head}<body>{body}</body></html>'
        try:
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            fail(f"cannot write {path}: {error.strerror}")


def _escaped(text: object) -> str:
    return escape(printable(text))


def _element(tag: str, text: object) -> str:
    return f"<{tag}>{_escaped(text)}</{tag}>"


def _table_row(cell_tag: str, cells: Sequence[object]) -> str:
    elements = "".join(_element(cell_tag, cell) for cell in cells)
    return f"<tr>{elements}</tr>"
