"""Charts as PNG and PDF files, through matplotlib's object API. Margins are worked out, as a layout pass is slow."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lab.core.waiting import on_all_cores
from lab.report.chart import GREY, GRID, INK, Chart, Mark, Panel
from lab.results.settings import flatten
from lab.results.wording import wrapped
from lab.store.files import write_atomic

# In inches. Shrunk to a column of 3.3, the type of a paper's figure is 6 points.
SCREEN_WIDTH, PAPER_WIDTH, SCREEN_HEIGHT, CHARACTER, LINE, RIGHT = 9.0, 4.6, 3.1, 0.072, 0.16, 0.15
MARKERS = {"dot": "o", "ring": "o", "cross": "x", "diamond": "D"}
_TICKS = {"color": GREY, "labelcolor": INK, "major.size": 2.5}
_AXES = {"labelsize": 9, "labelcolor": INK, "edgecolor": GREY, "linewidth": 0.7, "axisbelow": True}
_TITLES = {"titlesize": 9, "titleweight": "bold", "titlelocation": "left", "titlepad": 4, "titley": 1}
_STYLE = {
    "font.size": 8.5,
    "text": {"color": INK, "parse_math": False},
    "axes": _AXES | _TITLES | {"spines.top": False, "spines.right": False},
    **{"xtick": _TICKS, "ytick": _TICKS, "grid": {"color": GRID, "linewidth": 0.6}, "lines.solid_capstyle": "butt"},
    "legend": {"frameon": False, "handlelength": 1.4, "columnspacing": 1, "borderaxespad": 0.1},
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
STYLE: Any = flatten(_STYLE)
SAVING: Any = {"png": {"pil_kwargs": {"compress_level": 3}}, "pdf": {"metadata": {"CreationDate": None}}}


def write_graphs(folders: Mapping[Path, Iterable[Chart]], for_paper: bool = False) -> list[Path]:
    """Each chart that has something to show, as `<name>.png` in its folder, and `for_paper` as `<name>.pdf` too."""
    charts = [(folder, chart) for folder, own in folders.items() for chart in own if chart.panels]
    charts.sort(key=lambda pair: -len(pair[1].panels))  # so that the shares take about as long
    drawn, paths = on_all_cores([partial(images, chart, for_paper and chart.on_paper) for _, chart in charts]), []
    for (folder, chart), files in zip(charts, drawn, strict=True):
        for suffix, image in files.items():
            paths.append(folder / f"{chart.name}.{suffix}")
            write_atomic(paths[-1], image)
    return paths


def images(chart: Chart, for_paper: bool = False) -> dict[str, bytes]:
    """By file suffix."""
    files = {suffix: io.BytesIO() for suffix in ("png", "pdf")[: 1 + for_paper] if chart.panels}
    fonts = _bare_fonts() if for_paper else contextlib.nullcontext()
    with rc_context(STYLE), fonts, warnings.catch_warnings():  # names may be in any script
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _figure(chart, for_paper) if files else Figure()
        for suffix, file in files.items():
            figure.savefig(file, format=suffix, dpi=figure.dpi, **SAVING[suffix])
    return {suffix: file.getvalue() for suffix, file in files.items()}


@contextlib.contextmanager
def _bare_fonts() -> Iterator[None]:
    """A PDF places each glyph itself. Trimming its fonts' tables for layout would take half of its time."""
    from fontTools.subset import Options

    dropped = getattr(Options, "_drop_tables_default", [])  # matplotlib has no setting for it
    Options._drop_tables_default = [*dropped, "GSUB", "GPOS", "GDEF", "MATH", "kern"]
    try:
        yield
    finally:
        Options._drop_tables_default = dropped


def _figure(chart: Chart, for_paper: bool) -> Figure:
    """From the top: the subject, the panels, and the legend. Long text is wrapped and never cut."""
    if for_paper and len(chart.panels) > chart.columns and chart.panels[0].y.ticks:
        chart = replace(chart, panels=list(map(_named_by_legend, chart.panels)))
    figure = FigureCanvasAgg(Figure(dpi=300 if for_paper else 200, facecolor="white")).figure
    panels, columns = chart.panels, min(chart.columns, len(chart.panels))
    rows, width = math.ceil(len(panels) / columns), PAPER_WIDTH if for_paper else SCREEN_WIDTH * columns / chart.columns
    # A label that all panels have is written once, and so are the names of their rows.
    x_label = panels[0].x.label * all(panel.x.label == panels[0].x.label for panel in panels)
    y_label = panels[0].y.label * all(panel.y.label == panels[0].y.label for panel in panels)
    same_rows = all(panel.y.ticks and panel.y == panels[0].y for panel in panels)
    most_ticks = (5, 3, 3 - same_rows, 2)[columns - 1] if for_paper else 6 - 2 * (columns > 3)
    grid = [figure.add_subplot(rows, columns, index + 1) for index in range(len(panels))]
    for index, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        _draw(axes, panel, most_ticks, 0.55 if for_paper else 0.7)
        axes.set(xlabel=panel.x.label * (not x_label), ylabel=panel.y.label * (not y_label))
        if ticks := panel.y.ticks:
            named = not (same_rows and index % columns)
            axes.set_yticks(list(ticks), [_lines(text * named, 40 // min(columns, 2)) for text in ticks.values()])

    left = _gutter(grid[::columns]) + 0.2 * bool(y_label)
    between = _gutter([axes for index, axes in enumerate(grid) if index % columns]) + 0.1
    wide = (width - left - RIGHT - (columns - 1) * between) / columns
    for axes, panel in zip(grid, panels, strict=True):
        axes.set_title(_lines(panel.title, max(int((wide + RIGHT) / (1.12 * CHARACTER)), 6)))
        labels = list((panel.x.ticks or {}).values())
        if len(labels) * max(map(len, labels), default=0) * CHARACTER > 1.1 * wide:  # they would run into each other
            axes.tick_params("x", labelsize=6.5, labelrotation=18, pad=0)
    above = 0.1 + LINE * max(len(axes.get_title("left").splitlines()) for axes in grid)
    below = 0.25 + 0.22 * any(axes.get_xlabel() for axes in grid)
    tall = (2.3, 1.3, 0.85, 0.7)[columns - 1] if for_paper else SCREEN_HEIGHT * chart.height - 0.8
    if same_rows and for_paper:
        names = [label.get_text().splitlines() for label in grid[0].get_yticklabels()]
        tall = LINE * max(1.1, *map(len, names)) * len(names)
    legend = _add_legend(figure, chart, width)
    top, bottom = above + 0.25 * bool(chart.subject), below + legend + 0.2 * bool(x_label)
    figure.set_size_inches(width, height := top + rows * tall + (rows - 1) * (above + below) + bottom)
    margins = left / width, bottom / height, 1 - RIGHT / width, 1 - top / height
    figure.subplots_adjust(*margins, wspace=between / wide, hspace=(above + below) / tall)
    put = partial(figure.text, size=9, transform=figure.dpi_scale_trans, ha="center", va="center")
    put(0.05, height - 0.15, chart.subject, ha="left")
    put((left + width - RIGHT) / 2, legend + 0.12, x_label)
    put(0.1, (bottom + height - top) / 2, y_label, rotation=90)
    return figure


def _gutter(grid: Sequence[Axes]) -> float:
    """The room that these panels need on their left."""
    ticks = (axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks())) for axes in grid)
    longest = sorted({line for own in ticks for text in own for line in text.splitlines()}, key=lambda s: (len(s), s))
    widths = (text_to_path.get_text_width_height_descent(line, FontProperties(), False)[0] for line in longest[-5:])
    return 0.16 + max(widths, default=0) / 72 + 0.22 * any(axes.get_ylabel() for axes in grid)


def _add_legend(figure: Figure, chart: Chart, width: float) -> float:
    """Returns its height."""
    if not (entries := chart.legend):
        return 0
    labels = [_lines(mark.label, 55 if len(entries) < 4 or width > PAPER_WIDTH else 26) for mark in entries]
    widest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(width / (0.4 + CHARACTER * widest))))
    handles = [Line2D([], [], **_style(replace(mark, opacity=1), 0.7)) for mark in entries]
    labels = ["\u200b" * label.startswith("_") + label for label in labels]  # or it is left out
    legend = figure.legend(handles, labels, loc="lower center", ncols=columns)
    return legend.get_window_extent().height / figure.dpi + 0.03


def _named_by_legend(panel: Panel) -> Panel:
    """With several rows of panels, that takes less room than names beside each."""
    marks = [replace(mark, label=(panel.y.ticks or {}).get(round(mark.y[0]), "")) for mark in reversed(panel.marks)]
    return panel._replace(y=panel.y._replace(ticks={}), marks=sorted(marks, key=lambda mark: mark.shape == "diamond"))


def _draw(axes: Axes, panel: Panel, most_ticks: int, points_per_pixel: float) -> None:
    crowding = max(1, sum(mark.shape == "area" for mark in panel.marks) / 2) ** 0.75
    for mark in panel.marks:
        if mark.shape == "area":
            axes.fill(mark.x, mark.y, color=mark.colour, alpha=mark.opacity / crowding, linewidth=0, zorder=1.6)
        else:
            axes.plot(mark.x, mark.y, **_style(mark, points_per_pixel))
    for x, y, text in panel.notes:
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 0.8}
        axes.annotate(text, (x, y), (4, 0), textcoords="offset points", va="center", fontsize=7.5, bbox=backing)
    axes.spines[["left", "bottom"]].set(visible=panel.y.ticks != {} or not panel.x.ticks)
    axes.set(xlim=panel.x.limits or axes.get_xlim(), ylim=panel.y_limits or axes.get_ylim())
    for drawn, axis, most in ((axes.xaxis, panel.x, most_ticks), (axes.yaxis, panel.y, most_ticks + (most_ticks < 6))):
        drawn.grid(axis.grid)
        if axis.ticks is None:
            drawn.set_major_locator(MaxNLocator(most, steps=[1, 2, 2.5, 5, 10]))
            drawn.set_major_formatter(FuncFormatter(partial(_tick_text, max(map(abs, drawn.get_view_interval())))))
        else:
            drawn.set_ticks(list(axis.ticks), list(axis.ticks.values()))


def _style(mark: Mark, points_per_pixel: float) -> dict[str, Any]:
    style, size = {"color": mark.colour, "alpha": mark.opacity}, mark.size * points_per_pixel
    if mark.shape not in MARKERS:
        return style | {"linewidth": size, "linestyle": ":" if mark.shape == "dotted" else "-"}
    is_open = mark.shape in ("ring", "cross")
    style |= {"linestyle": "", "marker": MARKERS[mark.shape], "markersize": size, "markeredgewidth": int(is_open)}
    return style | {"fillstyle": "none" if is_open else "full"}


def _tick_text(largest: float, value: float, _position: int) -> str:
    size, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if largest >= 1e4 and value else (1, "")
    return f"{value / size + 0.0:g}{suffix}".replace("-", "−")


def _lines(text: str, width: int) -> str:
    return "\n".join(wrapped(text, width))
