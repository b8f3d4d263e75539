"""Writes charts as files."""

from collections.abc import Iterable
from pathlib import Path

from lab.report.chart import Chart
from lab.report.draw_paper import paper_images
from lab.report.draw_png import png
from lab.store.files import write_atomic


def write_graphs(folder: Path, charts: Iterable[Chart], for_paper: bool = False) -> list[Path]:
    """Each chart that has something to show, as `<name>.png`, and `for_paper` as `<name>.pdf` too."""
    drawn = {
        folder / f"{chart.name}.{suffix}": image
        for chart in charts
        if chart.panels
        for suffix, image in (paper_images(chart) if for_paper else {"png": png(chart)}).items()
    }
    for path, image in drawn.items():
        write_atomic(path, image)
    return list(drawn)
