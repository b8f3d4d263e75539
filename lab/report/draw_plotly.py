"""Chart panels as plotly figures. They are plain dicts, since plotly's checked objects take seconds at 200 trials."""

import html
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lab.report.chart import GREY, GRID, INK, Axis, Bars, Caption, Line, Mark, Panel, Points

SYMBOLS = {"dot": "circle", "ring": "circle-open", "cross": "x-thin-open", "diamond": "diamond"}
FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"

Json = dict[str, Any]


def figure(panel: Panel) -> Json:
    """The legend is left to the page, which draws one for all panels of a chart; `meta` ties a trace to its entry."""
    traces = [trace | {"meta": mark.label} for mark in panel.marks for trace in _traces(mark)]
    title = {"text": _literal(panel.title), "x": 0, "xref": "paper", "font": {"size": 14, "weight": 600}}
    layout = {
        "title": title,
        "font": {"family": FONT, "size": 12, "color": INK},
        "margin": {"l": 56, "r": 16, "t": 36, "b": 44},
        "xaxis": _axis(panel.x, panel.x.limits) | {"showline": panel.y.ticks != {}},
        "yaxis": _axis(panel.y, panel.y_limits),
        "annotations": [_annotation(note) for note in panel.notes],
        "showlegend": False,
        "hovermode": "closest",
    }
    return {"data": traces, "layout": layout}


def _traces(mark: Mark) -> list[Json]:
    if isinstance(mark, Line):
        return [*_band(mark), _line(mark)]
    if isinstance(mark, Bars):
        bars = {"type": "bar", "orientation": "h", "width": 0.6, "marker": {"color": mark.colour}, "hoverinfo": "x"}
        return [bars | {"opacity": mark.opacity} | _position(mark.x, mark.y)]
    return [_points(mark)]


def _line(line: Line) -> Json:
    return _position(line.x, line.y) | {
        "mode": "markers" if np.size(line.x) == 1 else "lines",
        "line": {"color": line.colour, "width": line.width, "dash": "dot" if line.dotted else "solid"},
        "marker": {"color": line.colour, "size": 4 * line.width},
        "opacity": line.opacity,
        "text": _literal(line.hover or line.label),
        "hoverinfo": "text" if "\n" in line.hover else "text+x+y",  # a longer text gives the values itself
    }


def _band(line: Line) -> list[Json]:
    if line.low is None or line.high is None:
        return []
    x, low, high = np.array([line.x, line.low, line.high], dtype=float)
    known = ~np.isnan(low)
    outline = _position(np.r_[x[known], x[known][::-1]], np.r_[low[known], high[known][::-1]])
    fill = {
        "mode": "none",
        "fill": "toself",
        "fillcolor": line.colour,
        "opacity": line.band_opacity,
        "hoverinfo": "skip",
    }
    return [outline | fill] if known.any() else []


def _points(points: Points) -> Json:
    trace = _position(points.x, points.y) | {
        "mode": "markers",
        "marker": {"color": points.colour, "size": points.size, "symbol": SYMBOLS[points.shape]},
        "opacity": points.opacity,
        "text": [_literal(text) for text in points.hover],
        "hoverinfo": "text" if points.hover else "x+y",
    }
    if points.low is not None and points.high is not None:
        middle, low, high = np.array([getattr(points, points.whiskers), points.low, points.high], dtype=float)
        lengths = {"array": _numbers(high - middle), "arrayminus": _numbers(middle - low), "symmetric": False}
        trace[f"error_{points.whiskers}"] = lengths | {"color": points.colour, "thickness": 1.5, "width": 0}
    return trace


def _axis(axis: Axis, limits: tuple[float, float] | None) -> Json:
    drawn = {
        "type": "linear",
        "title": {"text": _literal(axis.label), "standoff": 8},
        "visible": axis.ticks != {},
        "showgrid": axis.grid,
        "gridcolor": GRID,
        "zeroline": False,
        "showline": True,
        "linecolor": GREY,
        "ticks": "outside",
        "ticklen": 3,
        "automargin": True,
        "exponentformat": "SI",
        "minexponent": 4,
        "hoverformat": ",.6~r",
    }
    if axis.ticks:
        drawn |= {"tickvals": list(axis.ticks), "ticktext": [_literal(text) for text in axis.ticks.values()]}
    return drawn | ({"range": limits} if limits else {})


def _annotation(note: Caption) -> Json:
    style = {"showarrow": False, "xanchor": "left", "xshift": 3, "bgcolor": "rgba(255,255,255,0.85)"}
    return {"x": note.x, "y": note.y, "text": _literal(note.text), "font": {"size": 11}, **style}


def _position(x: ArrayLike, y: ArrayLike) -> Json:
    return {"x": _numbers(x), "y": _numbers(y)}


def _numbers(values: ArrayLike) -> list[float | None]:
    """Seven digits are more than a screen shows, and halve the size of the file."""
    return [float(f"{v:.7g}") if math.isfinite(v) else None for v in np.asarray(values, dtype=float).tolist()]


def _literal(text: str) -> str:
    """Plotly reads its text as HTML, links included, and as maths between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")
