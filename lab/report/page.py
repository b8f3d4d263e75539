"""A self-contained HTML page, built block by block. Every string given to it is escaped here."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal

from plotly.offline import get_plotlyjs

from lab.report.chart import Chart, Line, Mark, Points
from lab.report.draw_plotly import figure
from lab.report.page_assets import SCRIPT, STYLE
from lab.results.statistics import Estimate
from lab.results.wording import brief, exact, number, with_interval
from lab.store.files import write_atomic

PANEL_PIXELS = 340
# The browser itself then refuses any request, whatever a spec's text holds.
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
GLYPHS = {"dot": "●", "ring": "○", "cross": "×", "diamond": "◆"}

Tone = Literal["", "best", "good", "bad", "muted", "prose"]


@dataclass(frozen=True)
class TableCell:
    text: str
    value: float | None = None  # what it sorts by, if it is a number
    tone: Tone = ""
    swatch: str = ""
    tooltip: str = ""


Content = TableCell | Estimate | str | float
Row = dict[str, Content]


def spec_cell(value: Any) -> TableCell:
    """A spec value, shortened, with all of it as the tooltip."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return TableCell(brief(value), value if is_number else None, tooltip=exact(value))


class Page:
    def __init__(self, title: str) -> None:
        self.title = title
        self.drawn: list[Chart] = []
        self._blocks = [f"<h1>{escape(title)}</h1>"]

    def heading(self, text: str, level: int = 2) -> None:
        self._blocks.append(f"<h{level}>{escape(text)}</h{level}>")

    def text(self, text: str) -> None:
        self._blocks.append(f"<p>{escape(text)}</p>")

    def warning(self, text: str) -> None:
        self._blocks.append(f'<p class="warning">{escape(text)}</p>')

    def tiles(self, *tiles: tuple[str, str, str]) -> None:
        """Headline figures, each a name, a value and a remark."""
        cells = ('<div class="tile">{}<b>{}</b>{}</div>'.format(*map(escape, tile)) for tile in tiles)
        self._blocks.append(f'<div class="tiles">{"".join(cells)}</div>')

    def folded_json(self, title: str, content: Any) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        self._blocks.append(f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>")

    def table(self, rows: Sequence[Mapping[str, Content]]) -> None:
        """A sortable table with a column for every key of its rows."""
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        cells = [[_as_cell(row.get(heading, "")) for heading in headings] for row in rows]
        aligns = ["number" if any(c.value is not None for c in column) else "" for column in zip(*cells, strict=True)]
        head = "".join(f'<th class="{a}">{escape(text)}</th>' for text, a in zip(headings, aligns, strict=True))
        body = "\n".join(f"<tr>{''.join(map(_cell_html, row, aligns))}</tr>" for row in cells)
        self._blocks.append(
            f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
        )

    def charts(self, *charts: Chart) -> None:
        """Charts side by side where they fit, leaving out any with nothing to show."""
        shown = [chart for chart in charts if chart.panels]
        self.drawn += shown
        self._blocks.append(f'<div class="charts">{"".join(map(_chart_html, shown))}</div>')
        if not shown:
            self.text("Nothing has been logged to draw here.")

    def write(self, path: Path) -> Path:
        figures = [figure(panel) for chart in self.drawn for panel in chart.panels]
        data = json.dumps(figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        lines = [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(self.title)}</title><style>{STYLE}</style></head><body>",
            *self._blocks,
            f'<script id="figures" type="application/json">{data}</script>',
            f"<script>{get_plotlyjs()}</script>",
            f"<script>{SCRIPT}</script></body></html>",
        ]
        write_atomic(path, "\n".join(lines))
        return path


def _as_cell(content: Content) -> TableCell:
    if isinstance(content, TableCell):
        return content
    if isinstance(content, Estimate):
        return TableCell(with_interval(content), content.value)
    return TableCell(content) if isinstance(content, str) else TableCell(number(content), content)


def _cell_html(cell: TableCell, align: str) -> str:
    attributes = f'class="{align} {cell.tone}"'
    if cell.value is not None and math.isfinite(cell.value):
        attributes += f' data-value="{cell.value}"'
    if cell.tooltip and cell.tooltip != cell.text:
        attributes += f' title="{escape(cell.tooltip)}"'
    swatch = f'<span class="swatch" style="background:{cell.swatch}"></span>' if cell.swatch else ""
    return f"<td {attributes}>{swatch}{escape(cell.text)}</td>"


def _chart_html(chart: Chart) -> str:
    half = len(chart.panels) == 1 and chart.columns > 1
    plots = f'<div class="plot" style="height:{PANEL_PIXELS * chart.height:.0f}px"></div>' * len(chart.panels)
    return (
        f'<figure id="{chart.name}" class="{"half" if half else ""}">'
        f'<div class="panels" style="--columns:{min(chart.columns, len(chart.panels))}">{plots}</div>'
        f'<div class="legend">{"".join(map(_legend_html, chart.legend))}</div>'
        f"<figcaption>{escape(chart.caption)}</figcaption></figure>"
    )


def _legend_html(mark: Mark) -> str:
    glyph = GLYPHS[mark.shape] if isinstance(mark, Points) else ""
    stroke = (
        f"border-top:{max(mark.width, 1.5)}px {'dotted' if mark.dotted else 'solid'}" if isinstance(mark, Line) else ""
    )
    key, label = f'<span style="color:{mark.colour};{stroke}">{glyph}</span>', escape(mark.label)
    return f'<button value="{label}" aria-pressed="true">{key}{label}</button>'
