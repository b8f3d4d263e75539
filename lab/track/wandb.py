"""Weights & Biases runs."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from lab.core.options import Options
from lab.core.registry import register
from lab.store.logs import Report
from lab.track.base import Tracker, flat_spec, metrics, outcome, run_id


class WandBOptions(Options):
    mode: Literal["offline", "online"] = "offline"
    """offline writes to t<k>/wandb in the run folder, for `wandb sync`. online sends to your W&B account."""
    project: str | None = None
    """Null: the spec's name."""
    entity: str | None = None
    """The user or team that owns the project. Null: your account's default."""
    tags: list[str] = []
    """Tags for the run."""


@register
class WandB(Tracker):
    """A Weights & Biases run for each trial, grouped by run folder. Offline unless you ask."""

    Options = WandBOptions
    _extra = "wandb"

    def __init__(self, options: WandBOptions, spec: dict[str, Any], folder: Path) -> None:
        super().__init__(options, spec, folder)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its only switch
        import wandb

        # Only the spec and the metrics go: not the console, the code, the git remote or facts about the machine.
        settings = wandb.Settings(
            console="off",
            silent=options.mode == "offline",
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self.run = wandb.init(
            mode=options.mode,
            project=options.project or re.sub(r"[/\\#?%:]", "_", spec["name"])[:128],
            entity=options.entity,
            tags=options.tags,
            group=folder.parent.name[:128],
            name=f"{folder.parent.name}/{folder.name}"[-128:],
            id=run_id(folder),
            resume="allow",  # offline too, so that `wandb sync` adds a resumed run's part to the earlier one
            reinit="create_new",
            dir=folder,
            config=flat_spec(spec),
            settings=settings,
        )
        # W&B's own step may never go back, and groups of sessions advance at their own pace.
        self.run.define_metric("*", step_metric="frame")

    def log(self, report: Report) -> None:
        self.run.log(metrics(report) | {"frame": report.frame})

    def finish(self, status: str) -> None:
        try:
            score, labels = outcome(self.folder, status)
            self.run.summary.update({"status": status} | score | labels)
        finally:
            self.run.finish(exit_code=int(status == "failed"))
