"""Charts described as data, so that the report and the PNG files draw the same thing."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

INK, GREY, PALE, GRID, RED = "#22272e", "#6b7480", "#aab2bd", "#e8ebef", "#c62828"
# Okabe and Ito's colours come first, being distinct to colour-blind readers. Red is kept for failures.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#5e3c99", "#8c6d31", "#a6b317", "#333333")


def colour(index: int) -> str:
    """A different colour for every index."""
    if index < len(PALETTE):
        return PALETTE[index]
    rgb = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.35, 0.5, 0.65)[index % 3], 0.6)  # golden-angle hues
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


@dataclass(frozen=True)
class Line:
    """A curve, with a band from `low` to `high` if given. Marks with one label share a legend entry."""

    x: ArrayLike
    y: ArrayLike
    colour: str
    label: str = ""
    hover: str = ""
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    width: float = 2.0
    opacity: float = 1.0
    dotted: bool = False
    band_opacity: float = 0.18


@dataclass(frozen=True)
class Points:
    """Markers, each with a whisker from `low` to `high` if given."""

    x: ArrayLike
    y: ArrayLike
    colour: str
    label: str = ""
    hover: Sequence[str] = ()
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    whiskers: Literal["x", "y"] = "y"
    shape: Literal["dot", "ring", "cross", "diamond"] = "dot"
    size: float = 7.0
    opacity: float = 1.0


@dataclass(frozen=True)
class Bars:
    """Horizontal bars of length `x`."""

    x: ArrayLike
    y: ArrayLike
    colour: str
    label: str = ""
    opacity: float = 1.0


@dataclass(frozen=True)
class Caption:
    """Small text to the right of a point, above every mark."""

    x: float
    y: float
    text: str


Mark = Line | Points | Bars


@dataclass(frozen=True)
class Axis:
    label: str = ""
    ticks: dict[float, str] | None = None  # None leaves them to the library; {} hides the axis
    limits: tuple[float, float] | None = None
    grid: bool = True


@dataclass(frozen=True)
class Panel:
    """Later marks are drawn over earlier ones, and come earlier in the legend."""

    title: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    notes: Sequence[Caption] = field(default_factory=tuple)

    @property
    def y_limits(self) -> tuple[float, float] | None:
        """Unless given, limits that cut off bands so wide that they would flatten the lines, as two sessions' are."""
        bands = [mark for mark in self.marks if isinstance(mark, Line) and mark.low is not None]
        if self.y.limits or not bands:
            return self.y.limits
        lines = np.hstack([mark.y for mark in self.marks])
        low, high = np.nanmin(lines), np.nanmax(lines)
        edges = np.hstack([lines, *(np.ravel(np.array([mark.low, mark.high])) for mark in bands)])
        bottom, top, span = np.nanmin(edges), np.nanmax(edges), high - low
        if not span or top - bottom < 1.5 * span:
            return None
        return float(max(bottom, low - span / 4) - span / 20), float(min(top, high + span / 4) + span / 20)


@dataclass(frozen=True)
class Chart:
    name: str  # of its PNG file
    caption: str
    panels: Sequence[Panel]
    columns: int = 2  # how many panels fit across the page
    height: float = 1.0  # of a panel, as a multiple of the usual
    subject: str = ""  # heads its PNG file, which has no page around it

    @property
    def legend(self) -> list[Mark]:
        """The topmost mark with each label, dotted lines last."""
        entries: dict[str, Mark] = {}
        for mark in (mark for panel in self.panels for mark in reversed(panel.marks) if mark.label):
            entries.setdefault(mark.label, mark)
        return sorted(entries.values(), key=lambda mark: isinstance(mark, Line) and mark.dotted)


def row_axis(labels: Sequence[str]) -> Axis:
    """A vertical axis that lists labels from the top down, at 0, 1, 2..."""
    return Axis(ticks=dict(enumerate(labels)), limits=(len(labels) - 0.4, -0.6), grid=False)


def row_height(rows: int) -> float:
    return 0.28 + 0.1 * max(rows, 3)
