"""MLflow runs."""

import logging
import os
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from lab.core.errors import SpecError
from lab.core.options import Options
from lab.core.registry import register
from lab.store.logs import Report
from lab.track.base import Tracker, flat_spec, metrics, outcome, run_id

_STATUSES = {"done": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_STORE, _ARTIFACTS = "mlflow.db", "mlflow-artifacts"


class MLflowOptions(Options):
    tracking_uri: str | None = None
    """An MLflow server or database. Null: the SQLite file mlflow.db in the data folder."""
    experiment: str | None = None
    """The experiment to add the run to. Null: the spec's name."""


@register
class MLflow(Tracker):
    """An MLflow run for each trial, with the best policy as an artifact."""

    Options = MLflowOptions
    _extra = "mlflow"

    @classmethod
    def check(cls, options: MLflowOptions) -> None:
        super().check(options)
        uri = options.tracking_uri
        is_folder = uri and uri != "databricks" and re.match(r"file:|[^:]*$", uri)
        if is_folder and "MLFLOW_ALLOW_FILE_STORE" not in os.environ:
            raise SpecError(
                "meta.trackers: MLflow's tracking_uri cannot be a folder, since MLflow has retired that kind of store. "
                "Use a server, or a file such as sqlite:///runs.db."
            )

    def __init__(self, options: MLflowOptions, spec: dict[str, Any], folder: Path) -> None:
        super().__init__(options, spec, folder)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # its only switch, and read on import
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.entities, data = mlflow.entities, folder.parent.parent
        self.unsent: list[Any] = []
        with FileLock(data / ".mlflow.lock"):  # the trials of a search would each create the store and the experiment
            self.client = mlflow.MlflowClient(options.tracking_uri or sqlite_uri(data / _STORE))
            if not options.tracking_uri:
                _follow_move(data)
            run = self._run(self._experiment(data))
        self.run_id = run.info.run_id
        values = {_key(path): str(value)[:6000] for path, value in flat_spec(spec).items()}
        known, tags = run.data.params, run.data.tags
        # A parameter can never change, so what a resume changed becomes a tag, which then follows every change.
        changed = {key: value for key, value in values.items() if tags.get(key, known.get(key, value)) != value}
        self.client.log_batch(
            self.run_id,
            params=[self.entities.Param(key, value) for key, value in values.items() if key not in known],
            tags=[self.entities.RunTag(key, value) for key, value in changed.items()],
        )
        if "stop_reason" in tags:  # the trial is going on again
            self.client.delete_tag(self.run_id, "stop_reason")

    def log(self, report: Report) -> None:
        self._add(metrics(report), report.frame)

    def flush(self) -> None:
        self.client.log_batch(self.run_id, self.unsent)
        self.unsent = []

    def finish(self, status: str) -> None:
        from lab.policy.choosing import find_policy

        try:
            score, labels = outcome(self.folder, status)
            self._add(score, 0)
            tags = [self.entities.RunTag(name, str(value)) for name, value in labels.items()]
            self.client.log_batch(self.run_id, self.unsent, tags=tags)
            self.client.log_artifact(self.run_id, str(find_policy(self.folder.parent, int(self.folder.name[1:]))))
        except SpecError:
            pass  # no session got as far as a policy
        finally:
            self.client.set_terminated(self.run_id, _STATUSES[status])

    def _experiment(self, data: Path) -> str:
        name = self.options.experiment or self.spec["name"]
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
            # A deleted experiment takes no runs, yet keeps its name, and only an active one can be renamed.
            self.client.restore_experiment(found.experiment_id)
            self.client.rename_experiment(found.experiment_id, f"{name} (deleted {found.experiment_id})")
            self.client.delete_experiment(found.experiment_id)
        artifacts = None if self.options.tracking_uri else (data / _ARTIFACTS).as_uri()
        return str(self.client.create_experiment(name, artifacts))

    def _run(self, experiment: str) -> Any:
        """The run that this trial began earlier, or a new one."""
        tag = run_id(self.folder)
        for run in self.client.search_runs([experiment], f"tags.lab_trial = '{tag}'"):
            self.client.update_run(run.info.run_id, "RUNNING")
            return run
        name = f"{self.folder.parent.name}/{self.folder.name}"
        return self.client.create_run(experiment, tags={"lab_trial": tag}, run_name=name)

    def _add(self, values: dict[str, float], frame: int) -> None:
        now = int(time.time() * 1000)
        self.unsent += [self.entities.Metric(_key(name), value, now, frame) for name, value in values.items()]


def sqlite_uri(path: Path) -> str:
    """SQLAlchemy decodes %20 and the like only from 2.1 on, so the path is left for SQLite itself to decode."""
    from sqlalchemy.engine import URL

    # With a slash in it, MLflow would take this for a relative path, and make its folders.
    file = f"file:{quote(path.as_posix(), safe='')}"
    return URL.create("sqlite", database=file, query={"uri": "true"}).render_as_string()


def _follow_move(data: Path) -> None:
    """The store holds its artifacts' absolute paths, and MLflow has no call that changes them when the folder moves."""
    from mlflow.tracking._tracking_service import utils

    new = (data / _ARTIFACTS).as_uri()
    with closing(sqlite3.connect(data / _STORE, timeout=60)) as store, store:
        places = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for old in {place for (place,) in store.execute(places, [f"file:%/{_ARTIFACTS}"])} - {new}:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, new])
            getattr(utils, "_artifact_repos_cache", {}).clear()  # where this process last saw each run's artifacts


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]
