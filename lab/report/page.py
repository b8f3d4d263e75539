"""A page that is one HTML file, built block by block. Every string given to it is escaped here.

Its charts are plotly figures, which page.js draws. They are plain dicts, since plotly's checked objects take seconds at
200 trials. plotly.js and all the data are compressed, which takes the file from 5 MB to under 2.
"""

import json
import math
import time
import zlib
from collections.abc import Sequence
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from lab.report.chart import GREY, GRID, INK, Axis, Chart, Mark, Panel
from lab.report.explorer import Explorer
from lab.report.table import ResultTable, Row
from lab.results.wording import duration
from lab.store.files import write_atomic
from lab.store.housekeeping import Pace

PANEL_PIXELS = 340
_SOURCES = ("page.css", "explorer.js", "page.js")
# The browser itself then refuses any request, whatever a spec's text holds.
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
MARKERS = {
    "dot": ("circle", "●"),
    "ring": ("circle-open", "○"),
    "cross": ("x-thin-open", "×"),
    "diamond": ("diamond", "◆"),
}
AXIS_STYLE = {
    **{"type": "linear", "gridcolor": GRID, "zeroline": False, "linecolor": GREY, "ticks": "outside", "ticklen": 3},
    **{"automargin": True, "exponentformat": "SI", "minexponent": 4, "hoverformat": ",.6~r"},
}
NOTE_STYLE = {"showarrow": False, "xanchor": "left", "xshift": 3, "bgcolor": "#ffffffd9", "font": {"size": 11}}


class Page:
    def __init__(self, title: str) -> None:
        self.title = title
        self.drawn: list[Chart] = []
        self.filed: list[Chart] = []
        """Charts for graph/ alone. On the page, the explorer shows what they do."""
        self.explored: tuple[dict[str, Any] | None, np.ndarray] = None, np.zeros(0, "f4")
        self._blocks = [f"<h1>{escape(title)}</h1>"]

    def section(self, heading: str, *parts: str | ResultTable | list[Row] | Chart, level: int = 2) -> None:
        """Its texts and tables, and then its charts, side by side where they fit. Empty ones are left out."""
        self._blocks += [f"<h{level}>{escape(heading)}</h{level}>"] * bool(heading)
        for part in parts:
            if isinstance(part, str) and part:
                self._blocks.append(f"<p>{escape(part)}</p>")
            elif isinstance(part, ResultTable | list) and part:
                self._blocks.append((ResultTable(part) if isinstance(part, list) else part).html())
        if shown := [part for part in parts if isinstance(part, Chart) and part.panels]:
            self.drawn += shown
            self._blocks.append(f'<div class="charts">{"".join(map(_chart_html, shown))}</div>')

    def explore(self, explorer: Explorer) -> None:
        self.section("Curves")
        if (content := explorer.content())[0]["columns"]:
            self.explored = content
            self._blocks.append('<div id="explorer"></div>')
        else:
            self.section("", "Nothing has been logged yet.")

    def headline(self, *sentences: str) -> None:
        self._blocks += [f'<p class="headline">{escape(text)}</p>' for text in sentences if text]

    def live(self, pace: Pace | None) -> None:
        """page.js loads a page with this block again and again."""
        share, left = pace or Pace(0)
        text = f"{math.floor(100 * share)}% done" + (f", about {duration(round(left))} left" if left else "")
        stamp = f'<time id="written" data-at="{time.time():.0f}">Written at {time.strftime("%H:%M:%S")}</time>'
        self._blocks.append(f'<p id="live"><progress value="{share:.4f}"></progress> {text}. {stamp}.</p>')

    def warn(self, *texts: str | None) -> None:
        self._blocks += [f'<p class="warning">{escape(text)}</p>' for text in texts if text]

    def tiles(self, tiles: Sequence[tuple[str, str, str]]) -> None:
        """Headline figures, each a name, a value and a remark."""
        cells = ('<div class="tile">{}<b>{}</b>{}</div>'.format(*map(escape, tile)) for tile in tiles)
        self._blocks.append(f'<div class="tiles">{"".join(cells)}</div>')

    def folded_json(self, title: str, content: Any) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        self._blocks.append(f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>")

    def folded_text(self, title: str, text: str, anchor: str) -> None:
        """A link to the anchor unfolds it."""
        paragraphs = "".join(f"<p>{escape(part)}</p>" for part in text.strip().split("\n\n"))
        inside = f'<div id="{anchor}">{paragraphs}</div>'
        self._blocks.append(f"<details><summary>{escape(title)}</summary>{inside}</details>")

    def write(self, path: Path) -> Path:
        explorer, numbers = self.explored
        figures = [_figure(panel) for chart in self.drawn for panel in chart.panels]
        data = {"figures": figures, "explorer": explorer, "blank": _figure(Panel("", Axis(), Axis(), []))["layout"]}
        planes = numbers.astype("<f4").view(np.uint8).reshape(-1, 4).T  # the like bytes of all numbers lie together
        packed = {"data": _packed(json.dumps(data, allow_nan=False).encode()), "numbers": _packed(planes.tobytes(), 3)}
        style, *scripts = (files("lab.report").joinpath(name).read_text("utf-8") for name in _SOURCES)
        lines = [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(self.title)}</title><style>{style}</style></head><body>",
            *self._blocks,
            *(f'<script id="{name}" type="text/plain">{text}</script>' for name, text in packed.items()),
            f'<script id="plotly" type="text/plain">{_packed_plotly()}</script>',
            f"<script>{''.join(scripts)}</script></body></html>",
        ]
        write_atomic(path, "\n".join(lines))
        return path


@cache
def _packed_plotly() -> str:
    return _packed(get_plotlyjs().encode())


def _packed(data: bytes, level: int = 5) -> str:
    """Compressed, with five digits for each four bytes, of which the first four give the length. No digit is a <."""
    body = zlib.compress(data, level)
    words = np.frombuffer(len(body).to_bytes(4, "little") + body + bytes(-len(body) % 4), "<u4")
    digits = np.stack([words // 85**power % 85 for power in range(5)], 1).astype(np.uint8) + ord("(")
    return digits.tobytes().decode().replace("<", "~")


def _chart_html(chart: Chart) -> str:
    half = len(chart.panels) == 1 and chart.columns > 1
    plots = f'<div class="plot" style="height:{PANEL_PIXELS * chart.height:.0f}px"></div>' * len(chart.panels)
    return (
        f'<figure id="{chart.name}" class="{"half" * half}">'
        f'<div class="panels" style="--columns:{min(chart.columns, len(chart.panels))}">{plots}</div>'
        f'<div class="legend">{"".join(map(_legend_html, chart.legend))}</div>'
        f"<figcaption>{escape(chart.caption)}</figcaption></figure>"
    )


def _legend_html(mark: Mark) -> str:
    glyph, label = MARKERS[mark.shape][1] if mark.shape in MARKERS else "", escape(mark.label)
    stroke = "" if glyph else f"border-top:{max(mark.size, 1.5)}px {'dotted' if mark.shape == 'dotted' else 'solid'}"
    key = f'<span style="color:{mark.colour};{stroke}">{glyph}</span>'
    return f'<button value="{label}" aria-pressed="true">{key}{label}</button>'


def _figure(panel: Panel) -> dict[str, Any]:
    """The legend is left to the page, which draws one for all panels of a chart."""
    layout = {
        "title": {"text": _literal(panel.title), "x": 0, "xref": "paper", "font": {"size": 14, "weight": 600}},
        "font": {"family": FONT, "size": 12, "color": INK},
        "margin": {"l": 56, "r": 16, "t": 36, "b": 44},
        "xaxis": _axis(panel.x) | {"showline": panel.y.ticks != {}},
        "yaxis": _axis(panel.y._replace(limits=panel.y_limits)) | {"showline": True},
        "annotations": [{"x": x, "y": y, "text": _literal(text), **NOTE_STYLE} for x, y, text in panel.notes],
        "showlegend": False,
        "hovermode": "closest",
    }
    return {"data": list(map(_trace, panel.marks)), "layout": layout}


def _trace(mark: Mark) -> dict[str, Any]:
    """`meta` ties it to its legend entry. Seven digits are more than a screen shows, and halve the size of the file."""
    x, y = ([float(f"{v:.7g}") if math.isfinite(v) else None for v in values.tolist()] for values in (mark.x, mark.y))
    trace = {"x": x, "y": y, "meta": mark.label, "opacity": mark.opacity}
    if mark.shape == "area":
        return trace | {"mode": "none", "fill": "toself", "fillcolor": mark.colour, "hoverinfo": "skip"}
    text = list(map(_literal, mark.hover)) if isinstance(mark.hover, list) else _literal(mark.hover or mark.label)
    trace |= {"text": text, "hoverinfo": "text" if isinstance(text, list) or "<br>" in text else "text+x+y"}
    if mark.shape in MARKERS:
        marker = {"color": mark.colour, "size": mark.size, "symbol": MARKERS[mark.shape][0]}
        return trace | {"mode": "markers", "marker": marker}
    dash = "dot" if mark.shape == "dotted" else "solid"
    # Plotly leaves room around markers only, and a whisker that touched the edge would look cut off.
    trace |= {"mode": "lines+markers", "marker": {"opacity": 0}} if isinstance(text, list) else {"mode": "lines"}
    return trace | {"line": {"color": mark.colour, "width": mark.size, "dash": dash}}


def _axis(axis: Axis) -> dict[str, Any]:
    drawn = {"title": {"text": _literal(axis.label), "standoff": 8}, "visible": axis.ticks != {}, "showgrid": axis.grid}
    if axis.ticks:
        drawn |= {"tickvals": list(axis.ticks), "ticktext": [_literal(text) for text in axis.ticks.values()]}
    return AXIS_STYLE | drawn | ({"range": axis.limits} if axis.limits else {})


def _literal(text: str) -> str:
    """Plotly reads its text as HTML, links included, and as maths between dollar signs."""
    return escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")
