"""Charts at the size of a paper's figure, as PNG and PDF. Shrunk to a column of 3.3 inches, their type is 6 points."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from lab.report.chart import INK, Axis, Chart, Line, Panel, Points
from lab.report.draw_png import FONT_SIZE, add_legend, draw_panel, literal, without_glyph_warnings
from lab.results.labels import wrapped

DPI = 300
# In inches.
WIDTH, CHARACTER_WIDTH, LINE_HEIGHT = 4.6, 0.068, 0.15
LABEL_CHARACTERS = 20


def paper_images(chart: Chart) -> dict[str, bytes]:
    """By file suffix."""
    if len(chart.panels) > chart.columns and chart.panels[0].y.ticks:  # a legend names the rows in less room
        chart = replace(chart, panels=[_named_by_legend(panel) for panel in chart.panels])
    columns = min(chart.columns, len(chart.panels))
    rows = math.ceil(len(chart.panels) / columns)
    panels = [
        _fitted(panel, columns, index % columns == 0, len(chart.legend)) for index, panel in enumerate(chart.panels)
    ]
    entries = [replace(mark, label=wrapped(mark.label, 60 if len(chart.legend) < 4 else 26)) for mark in chart.legend]
    widest = max((len(line) for mark in entries for line in mark.label.splitlines()), default=0)
    legend_columns = max(1, min(len(entries), int(WIDTH / (0.4 + CHARACTER_WIDTH * widest))))
    legend_lines = math.ceil(sum(mark.label.count("\n") + 1 for mark in entries) / legend_columns)
    height = rows * _height(panels, columns) + 0.2 + 1.2 * LINE_HEIGHT * legend_lines

    figure = Figure(figsize=(WIDTH, height), dpi=DPI, facecolor="white", layout="constrained")
    FigureCanvasAgg(figure)
    for side, label_all in (("x", figure.supxlabel), ("y", figure.supylabel)):
        if len(panels) > 1 and len(labels := {getattr(panel, side).label for panel in panels}) == 1 and all(labels):
            label_all(literal(labels.pop()), fontsize=FONT_SIZE + 0.5, color=INK)
            panels = [replace(panel, **{side: replace(getattr(panel, side), label="")}) for panel in panels]
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_panel(axes, panel, ticks=(5, 3, 3 - bool(panel.y.ticks))[columns - 1])
        axes.set_title(axes.get_title("left"), loc="left", fontsize=FONT_SIZE, fontweight="bold", pad=3, color=INK)
    if entries:
        add_legend(figure, entries, loc="outside upper center", ncols=legend_columns, handlelength=1.4, columnspacing=1)
    images = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    with without_glyph_warnings(), rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
        figure.savefig(images["png"], format="png", pil_kwargs={"compress_level": 3})
        figure.set_layout_engine("none")
        figure.savefig(images["pdf"], format="pdf", metadata={"CreationDate": None})
    return {suffix: image.getvalue() for suffix, image in images.items()}


def _named_by_legend(panel: Panel) -> Panel:
    names = panel.y.ticks or {}
    marks = [replace(mark, label=names.get(round(np.mean(mark.y)), "")) for mark in reversed(panel.marks)]  # type: ignore[arg-type]
    return replace(panel, y=replace(panel.y, ticks={}), marks=marks)


def _fitted(panel: Panel, columns: int, leftmost: bool, crowd: int) -> Panel:
    """Long text is wrapped and never cut. Rows are named once, on the left."""
    y: Axis = panel.y
    room = WIDTH - 0.3
    if y.ticks:
        names = {at: wrapped(name, LABEL_CHARACTERS * (1 + (columns == 1))) for at, name in y.ticks.items()}
        room -= CHARACTER_WIDTH * max(len(line) for name in names.values() for line in name.splitlines() or [""])
        y = replace(y, ticks=names if leftmost else dict.fromkeys(names, ""))
    marks = [
        replace(mark, width=mark.width * (0.8 if columns > 1 else 1), band_opacity=0.1 if crowd > 5 else 0.18)
        if isinstance(mark, Line)
        else replace(mark, size=0.75 * mark.size)
        if isinstance(mark, Points)
        else mark
        for mark in panel.marks
    ]
    characters = int((room / columns - (0.1 if panel.y.ticks is not None else 0.35)) / (1.12 * CHARACTER_WIDTH))
    return replace(panel, title=wrapped(panel.title, characters), y=y, marks=marks)


def _height(panels: Sequence[Panel], columns: int) -> float:
    title = LINE_HEIGHT * max(len(panel.title.splitlines()) for panel in panels)
    if names := panels[0].y.ticks:
        return (
            title
            + 0.4
            + len(names) * LINE_HEIGHT * max(1.1, 0.95 * max(len(name.splitlines()) for name in names.values()))
        )
    return title + (2.6, 1.55, 1.1)[columns - 1]
