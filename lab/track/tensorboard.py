"""TensorBoard event files."""

import json
import textwrap
from pathlib import Path
from typing import Any

from lab.core.options import Options
from lab.core.registry import register
from lab.store.logs import Report
from lab.track.base import Tracker, flat_spec


class TensorBoardOptions(Options):
    log_dir: str | None = None
    """Write to <log_dir>/<run>/t<k>/s<j>. Null: to t<k>/tensorboard/s<j> in the run folder."""


@register
class TensorBoard(Tracker):
    """Event files, with a TensorBoard run for each session."""

    Options = TensorBoardOptions
    _extra = "tensorboard"

    def __init__(self, options: TensorBoardOptions, spec: dict[str, Any], folder: Path) -> None:
        super().__init__(options, spec, folder)
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        root = folder / "tensorboard"
        if options.log_dir:
            root = Path(options.log_dir).expanduser() / folder.parent.name / folder.name
        values = flat_spec(spec)
        self.writers: list[Any] = []
        for session in range(spec["meta"]["max_session"]):
            writer: Any = SummaryWriter(str(root / f"s{session}"))
            # `add_hparams` would put these in a run of their own, away from the curves. The first, which lists the
            # columns, is left out: TensorBoard would take one run's list for all runs, and without any it joins theirs.
            for summary in hparams(values | {"session": session}, {})[1:]:
                writer.file_writer.add_summary(summary)
            writer.add_text("spec", textwrap.indent(json.dumps(values, indent=2), "    "))
            self.writers.append(writer)

    def log(self, report: Report) -> None:
        for name, value in report.values.items():
            self.writers[report.session].add_scalar(f"{report.kind}/{name}", value, report.frame)

    def flush(self) -> None:
        for writer in self.writers:
            writer.flush()

    def finish(self, status: str) -> None:
        for writer in self.writers:
            writer.close()
