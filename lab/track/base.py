"""What a tracker must provide."""

import json
import math
import uuid
from pathlib import Path
from typing import Any, ClassVar

from pydash import omit

from lab.core import options as base_options
from lab.core.extras import require_extra
from lab.results.settings import flatten
from lab.store.files import write_atomic
from lab.store.logs import Report


class Tracker:
    """Follows one trial. Subclass it, `register` it, and name it in `meta.trackers`.

    It is made and called on a thread of its own, so it may block. If it raises, it is dropped with one warning.
    """

    Options: ClassVar[type[base_options.Options]] = base_options.Options
    _extra: ClassVar[str] = ""
    """The extra of the lab that installs its library, which is imported by that name."""

    def __init__(self, options: Any, spec: dict[str, Any], folder: Path) -> None:
        """Called when the trial starts, and again when it resumes. `folder` is the trial's, such as `<run>/t0`."""
        self.options, self.spec, self.folder = options, spec, folder

    @classmethod
    def check(cls, options: Any) -> None:
        """Called before any work. Raise `SpecError` to refuse the spec."""
        if cls._extra:
            require_extra(cls._extra, cls._extra, needed_by=f"meta.trackers: {cls.__name__}")

    def log(self, report: Report) -> None:
        """Receives each row of train.csv and eval.csv once, however often the trial resumes."""
        raise NotImplementedError

    def flush(self) -> None:
        """Called when no more reports are waiting. What has been logged then counts as delivered."""

    def finish(self, status: str) -> None:
        """Called last, with the trial's status: done, stopped, failed or interrupted."""


def flat_spec(spec: dict[str, Any]) -> dict[str, bool | int | float | str]:
    """A spec's values by dotted path; lists and nulls as JSON. Not its trackers, whose address can hold a password."""
    flat = flatten(omit(spec, "search", "study"))
    flat.pop("meta.trackers", None)
    return {
        path: value if isinstance(value, bool | int | float | str) else json.dumps(value)
        for path, value in flat.items()
    }


def metrics(report: Report) -> dict[str, float]:
    """For trackers that keep all sessions of a trial in one run."""
    return {f"{report.kind}/{name}/s{report.session}": value for name, value in report.values.items()}


def outcome(folder: Path, status: str) -> tuple[dict[str, float], dict[str, Any]]:
    """The trial's score as in summary.csv, and why it stopped and which trial it trained again, where those apply."""
    from lab.results.trial import TrialResult

    trial = TrialResult(folder.parent, int(folder.name[1:]))
    score = {} if status == "interrupted" else trial.score.columns("score")
    labels = {name: trial.record[name] for name in ("stop_reason", "retrain_of") if trial.record.get(name) is not None}
    return {name: value for name, value in score.items() if not math.isnan(value)}, labels


def run_id(folder: Path) -> str:
    """A name for the trial that is made once, and survives resuming and moving the folder."""
    path = folder / "trackers" / "id"
    if not path.exists():
        write_atomic(path, uuid.uuid4().hex[:16], sync=True)
    return path.read_text(encoding="utf-8").strip()
