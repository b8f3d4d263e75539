"""The one model of a chart. Everything in it is a mark, so that the page and the figure files need only draw those."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lab.results.curves import Curve
from lab.results.ranking import is_continuous, is_number
from lab.results.statistics import Estimate
from lab.results.wording import brief, exact

INK, GREY, PALE, GRID, RED = "#22272e", "#6b7480", "#aab2bd", "#e8ebef", "#c62828"
# Okabe and Ito's colours come first, being distinct to colour-blind readers. Red is kept for failures.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#5e3c99", "#8c6d31", "#a6b317", "#333333")
MOST_TICKS = 12


@dataclass
class Mark:
    """A line through points, the area within them, or a marker at each. Those with one label share a legend entry."""

    x: Any
    y: Any
    colour: str
    label: str = ""
    hover: str | list[str] = ""
    """For the whole mark, or for each point."""
    shape: Literal["line", "dotted", "area", "dot", "ring", "cross", "diamond"] = "line"
    size: float = 2.0
    """The width of a line or a marker, in pixels."""
    opacity: float = 1.0

    def __post_init__(self) -> None:
        self.x, self.y = np.asarray(self.x, dtype=float), np.asarray(self.y, dtype=float)
        if self.shape in ("line", "dotted") and self.x.size == 1:
            self.shape, self.size = "dot", 4 * self.size


class Axis(NamedTuple):
    label: str = ""
    ticks: dict[float, str] | None = None
    """None leaves them to the library, and {} hides the axis."""
    limits: tuple[float, float] | None = None
    grid: bool = True


class Panel(NamedTuple):
    """Later marks are drawn over earlier ones, and come earlier in the legend."""

    title: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    notes: Sequence[tuple[float, float, str]] = ()
    """Small texts, each to the right of a point."""

    @property
    def y_limits(self) -> tuple[float, float] | None:
        """Unless given, limits that cut off bands so wide that they would flatten the lines, as two sessions' are."""
        if self.y.limits or not any(mark.shape == "area" for mark in self.marks):
            return self.y.limits
        lines = np.hstack([mark.y for mark in self.marks if mark.shape != "area"])
        edges = np.hstack([mark.y for mark in self.marks])
        low, high, bottom, top = np.nanmin(lines), np.nanmax(lines), np.nanmin(edges), np.nanmax(edges)
        if not (span := high - low) or top - bottom < 1.5 * span:
            return None
        return float(max(bottom, low - span / 4) - span / 20), float(min(top, high + span / 4) + span / 20)


@dataclass
class Chart:
    name: str
    """Of its files."""
    caption: str
    panels: Sequence[Panel]
    """Those with no marks are left out."""
    height: float = 1.0
    """Of a panel, as a multiple of the usual."""
    columns: int = 0
    """How many panels fit across the page. By default, two or three."""
    subject: str = ""
    """Heads its file, which has no page around it."""
    on_paper: bool = True
    """Whether a study draws it for a paper, and not for a screen."""

    def __post_init__(self) -> None:
        self.panels = [panel for panel in self.panels if panel.marks]
        self.columns = self.columns or (2 if len(self.panels) in (1, 2, 4) else 3)

    @property
    def legend(self) -> list[Mark]:
        """The topmost mark with each label, dotted lines last."""
        entries: dict[str, Mark] = {}
        for mark in (mark for panel in self.panels for mark in reversed(panel.marks) if mark.label):
            entries.setdefault(mark.label, mark)
        return sorted(entries.values(), key=lambda mark: mark.shape == "dotted")


def colour(index: int) -> str:
    """A different colour for every index."""
    if index < len(PALETTE):
        return PALETTE[index]
    rgb = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.35, 0.5, 0.65)[index % 3], 0.6)  # golden-angle hues
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


def curve_marks(curve: Curve, shade: str, label: str = "", **style: Any) -> list[Mark]:
    """A line over its band, where it has one."""
    marks = [Mark(curve.frames, curve.mean, shade, label, **style)] if len(curve.frames) else []
    if curve.low is None or curve.high is None or not (known := ~np.isnan(curve.low)).any():
        return marks
    x, y = np.r_[curve.frames[known], curve.frames[known][::-1]], np.r_[curve.low[known], curve.high[known][::-1]]
    return [Mark(x, y, shade, label, shape="area", opacity=0.18), *marks]


def interval_marks(estimate: Estimate, scores: Sequence[float], row: float, shade: str, label: str = "") -> list[Mark]:
    """One row of a chart of intervals: a faint dot for each score, the whisker, and the estimate."""
    marks = [
        Mark(scores, [row] * len(scores), shade, label, shape="dot", size=5.5, opacity=0.35),
        Mark(estimate[1:], [row, row], shade, label, [str(estimate)] * 2, size=1.5),
        Mark([estimate.value], [row], shade, label, [str(estimate)], "diamond", size=9),
    ]
    return [mark for mark in marks if np.isfinite(mark.x).any() and not math.isnan(estimate.value)]


def row_axis(labels: Sequence[str]) -> Axis:
    """A vertical axis that lists labels from the top down, at 0, 1, 2..."""
    return Axis(ticks=dict(enumerate(labels)), limits=(len(labels) - 0.4, -0.6), grid=False)


def row_height(rows: int) -> float:
    return 0.28 + 0.1 * max(rows, 3)


def value_axis(values: Sequence[Any], label: str = "") -> tuple[np.ndarray, Axis]:
    """Places spec values between 0 and 1: choices evenly, and numbers on a log scale if they look log-uniform."""
    if not is_continuous(values):
        ordered = sorted({exact(value): value for value in values}.values(), key=_natural_order)
        places = {exact(value): (index + 0.5) / len(ordered) for index, value in enumerate(ordered)}
        ticks = {places[exact(value)]: brief(value, 20) for value in ordered[:: math.ceil(len(ordered) / MOST_TICKS)]}
        return np.array([places[exact(value)] for value in values]), Axis(label, ticks, (-0.05, 1.05), grid=False)
    low, high = min(values), max(values)
    is_log = 0 < 10 * low <= high and np.median(values) < (math.sqrt(low * high) + (low + high) / 2) / 2
    return number_axis(np.array(values, dtype=float), label, is_log=bool(is_log))


def number_axis(numbers: np.ndarray, label: str = "", *, is_log: bool = False) -> tuple[np.ndarray, Axis]:
    """Places numbers between 0 and 1. NaN stays NaN, but at least one must be known."""
    scaled = np.log10 if is_log else np.asarray
    low, high = scaled([np.nanmin(numbers), np.nanmax(numbers)])
    if not (span := high - low):
        return numbers - low + 0.5, Axis(label, {0.5: brief(float(low))})
    if is_log:
        steps = (1, 2, 5) if span < 1.4 else (1, 3) if span < 2.2 else (1,)
        marks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    else:
        step = next(s for s in 10.0 ** math.floor(math.log10(span / 6)) * np.array([1, 2, 5, 10]) if 6 * s >= span)
        marks = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    ticks = {float(at): f"{mark:g}" for mark in marks if -0.03 <= (at := (scaled(mark) - low) / span) <= 1.03}
    return (scaled(numbers) - low) / span, Axis(label, ticks, (-0.05, 1.05))


def _natural_order(value: Any) -> tuple[int, Any]:
    if is_number(value):
        return 0, value
    return (1, value) if isinstance(value, list) and all(map(is_number, value)) else (2, exact(value))
