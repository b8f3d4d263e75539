"""Keeps report.html up to date while a run trains."""

import logging
from pathlib import Path
from time import monotonic

from lab.core.errors import describe
from lab.store.files import numbered_folders

log = logging.getLogger("lab")
SECONDS, SECONDS_FOR_EACH_TRIAL, SHARE = 20.0, 3.0, 0.015


class FreshReport:
    """Call it often. It writes the page, without the graph files, whenever that keeps its share of the time."""

    def __init__(self, run: Path) -> None:
        self.run, self.last, self.cost = run, monotonic(), 0.0

    def __call__(self, *_: object) -> None:
        if (waited := monotonic() - self.last) < max(SECONDS, self.cost / SHARE):
            return
        if not self.cost and waited < SECONDS_FOR_EACH_TRIAL * len(numbered_folders(self.run, "t")):
            return  # a guess, until it has been timed
        from lab.report.report import write_report  # the end of the run would import this anyway

        began = monotonic()
        try:
            write_report(self.run, graphs=False)
        except Exception as error:
            log.debug("The report could not be brought up to date: %s", describe(error))
        self.last = monotonic()
        self.cost = self.last - began
