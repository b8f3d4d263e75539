"""Charts as PNG files, through matplotlib's object API. Margins are computed, as a layout pass is slow."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lab.report.chart import GREY, GRID, INK, Bars, Chart, Line, Mark, Panel, Points

DPI = 200
FONT_SIZE = 8.5
# In inches.
PAGE_WIDTH, PANEL_HEIGHT, CHARACTER_WIDTH, LEGEND_ROW = 9.0, 3.1, 0.07, 0.19
LEFT, RIGHT, TOP, BOTTOM = 0.75, 0.2, 0.32, 0.5
MARKERS = {"dot": "o", "ring": "o", "cross": "x", "diamond": "D"}
POINTS_PER_PIXEL = 0.7


def png(chart: Chart) -> bytes:
    columns = min(chart.columns, len(chart.panels))
    rows = math.ceil(len(chart.panels) / columns)
    longest_tick = max((len(text) for panel in chart.panels for text in (panel.y.ticks or {}).values()), default=0)
    left = max(LEFT, 0.25 + CHARACTER_WIDTH * longest_tick)
    cell_width, cell_height = PAGE_WIDTH / chart.columns + left - LEFT, PANEL_HEIGHT * chart.height

    entries = chart.legend
    entry_width = 0.55 + CHARACTER_WIDTH * max((len(mark.label) for mark in entries), default=0)
    width = max(columns * cell_width, entry_width)
    legend_columns = int(width / entry_width)
    legend_height = 0.1 + LEGEND_ROW * math.ceil(len(entries) / legend_columns)
    heading = TOP if chart.subject else 0
    height = heading + rows * cell_height + legend_height

    figure = Figure(figsize=(width, height), dpi=DPI, facecolor="white")
    figure.text(0.01, 1 - 0.08 / height, literal(chart.subject), va="top", fontsize=FONT_SIZE + 1, color=INK)
    for index, panel in enumerate(chart.panels):
        row, column = divmod(index, columns)
        x, y = column * cell_width + left, height - heading - (row + 1) * cell_height + BOTTOM
        size = (cell_width - left - RIGHT) / width, (cell_height - TOP - BOTTOM) / height
        draw_panel(figure.add_axes((x / width, y / height, *size)), panel)
    if entries:
        add_legend(figure, entries, loc="lower center", ncols=legend_columns)

    image = io.BytesIO()
    with without_glyph_warnings():
        FigureCanvasAgg(figure).print_png(image, pil_kwargs={"compress_level": 3})
    return image.getvalue()


def add_legend(figure: Figure, entries: Sequence[Mark], **placing: Any) -> None:
    handles = [Line2D([], [], **_style(replace(mark, opacity=1))) for mark in entries]
    labels = ["\u200b" * mark.label.startswith("_") + literal(mark.label) for mark in entries]  # or it is left out
    figure.legend(handles, labels, frameon=False, fontsize=FONT_SIZE, **placing)


@contextlib.contextmanager
def without_glyph_warnings() -> Iterator[None]:
    with warnings.catch_warnings():  # names may be in any script
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def draw_panel(axes: Axes, panel: Panel, ticks: int = 6) -> None:
    for mark in panel.marks:
        _draw_mark(axes, mark)
    for note in panel.notes:
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 0.8}
        style: dict[str, Any] = {"va": "center", "fontsize": FONT_SIZE - 1, "color": INK, "bbox": backing}
        axes.annotate(literal(note.text), (note.x, note.y), (4, 0), textcoords="offset points", **style)
    # A given y saves matplotlib from measuring every tick to place the title.
    axes.set_title(literal(panel.title), loc="left", y=1, fontsize=FONT_SIZE + 1, fontweight="bold", color=INK)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=FONT_SIZE, length=2.5, color=GREY, labelcolor=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set(color=GREY, linewidth=0.7, visible=panel.y.ticks != {} or not panel.x.ticks)
    axes.set(xlim=panel.x.limits or axes.get_xlim(), ylim=panel.y_limits or axes.get_ylim())
    for drawn, axis in ((axes.xaxis, panel.x), (axes.yaxis, panel.y)):
        drawn.set_label_text(literal(axis.label), fontsize=FONT_SIZE + 0.5, color=INK)
        if axis.ticks is None:
            drawn.set_major_locator(MaxNLocator(ticks + (drawn is axes.yaxis and ticks < 4), steps=[1, 2, 2.5, 5, 10]))
            drawn.set_major_formatter(FuncFormatter(partial(_tick_text, drawn)))
        else:
            drawn.set_ticks(list(axis.ticks), [literal(text) for text in axis.ticks.values()])
        if axis.grid:
            drawn.grid(color=GRID, linewidth=0.6)
    if _crowded(axes, panel):
        axes.tick_params("x", labelsize=FONT_SIZE - 2, labelrotation=18, pad=0)


def _draw_mark(axes: Axes, mark: Mark) -> None:
    x, y = np.asarray(mark.x, dtype=float), np.asarray(mark.y, dtype=float)
    if isinstance(mark, Bars):
        axes.barh(y, x, height=0.6, color=mark.colour, alpha=mark.opacity)
        return
    if mark.low is not None and mark.high is not None:
        if isinstance(mark, Line):
            axes.fill_between(x, mark.low, mark.high, color=mark.colour, alpha=mark.band_opacity, linewidth=0, zorder=2)
        else:
            whiskers, at = (axes.vlines, x) if mark.whiskers == "y" else (axes.hlines, y)
            whiskers(at, mark.low, mark.high, color=mark.colour, alpha=mark.opacity, linewidth=1.1)
    axes.plot(x, y, **_style(mark))


def _style(mark: Mark) -> dict[str, Any]:
    if isinstance(mark, Line):
        return {
            "color": mark.colour,
            "alpha": mark.opacity,
            "linewidth": mark.width * POINTS_PER_PIXEL,
            "linestyle": ":" if mark.dotted else "-",
            "marker": "o" if np.size(mark.x) == 1 else "",
            "markersize": 2 * mark.width,
        }
    if isinstance(mark, Points):
        return {
            "color": mark.colour,
            "alpha": mark.opacity,
            "linestyle": "",
            "marker": MARKERS[mark.shape],
            "markersize": mark.size * POINTS_PER_PIXEL,
            "markeredgewidth": 1 if mark.shape in ("ring", "cross") else 0,
            "markerfacecolor": "none" if mark.shape == "ring" else mark.colour,
        }
    return {"color": mark.colour, "linewidth": 6}


def _crowded(axes: Axes, panel: Panel) -> bool:
    """Whether the labels along the bottom would run into each other."""
    labels = list((panel.x.ticks or {}).values())
    return len(labels) * max(map(len, labels), default=0) * CHARACTER_WIDTH > 1.1 * axes.bbox.width / DPI


def _tick_text(axis: Any, value: float, _position: int) -> str:
    largest = max(map(abs, axis.get_view_interval()))
    size, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if largest >= 1e4 and value else (1, "")
    return f"{value / size + 0.0:g}{suffix}".replace("-", "−")


def literal(text: str) -> str:
    """Text between dollar signs would be parsed as maths."""
    return text.replace("$", r"\$")
