"""One trial of a run folder: its sessions, and what they scored."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydash import get, set_

from lab.core.secrecy import masked
from lab.results.metrics import Columns, closing_return, trial_metrics
from lab.results.statistics import Estimate, iqm_interval, mean_interval
from lab.store.files import numbered_folders
from lab.store.logs import read_log
from lab.store.records import read_record

SUCCESS = "info.is_success"


@dataclass(frozen=True)
class SessionResult:
    number: int
    seed: int | None
    status: str
    train: Columns
    eval: Columns

    def showing(self, column: str) -> "SessionResult":
        return replace(self, train=_showing(self.train, column), eval=_showing(self.eval, column))

    @property
    def frames(self) -> int:
        return int(max(self.train["frame"].max(initial=0), self.eval["frame"].max(initial=0)))


class TrialResult:
    """Reads each file when it is first needed. A trial that has written nothing yet is running, with no sessions."""

    def __init__(self, run_path: Path, number: int) -> None:
        self.number = number
        self.path = run_path / f"t{number}"
        self.record = read_record(self.path / "trial.json")
        self.status: str = self.record.get("status", "running")
        self.stop_reason: str | None = self.record.get("stop_reason")
        self.searched: dict[str, Any] = masked(self.record.get("searched") or {}, apart=True)
        self.retrain_of: int | None = self.record.get("retrain_of")
        self.shared_model: bool = self.record.get("shared_model", False)
        self.unwrapped = varies_wrappers(self.searched)  # whether its returns are taken from beneath the wrappers
        self.column: str | None = None  # one to show in place of its score's
        self.strict = False  # whether a session has failed, and the others therefore do not count
        # Its completed runs on fresh seeds, from read_trials: the one that ranks it, and the one that is reported.
        self.runoff: TrialResult | None = None
        self.retraining: TrialResult | None = None
        self.retrained = False  # whether any has begun

    @cached_property
    def spec(self) -> dict[str, Any]:
        """Without its secrets."""
        if spec := read_record(self.path / "spec.json"):
            return dict(masked(spec, apart=True))
        spec = read_record(self.path.parent / "spec.json")
        for path, value in self.searched.items():  # values that make no valid spec were never written
            set_(spec, path, value)
        return dict(masked(spec, apart=True))

    @property
    def is_final(self) -> bool:
        """Whether it trains a search's winner once more, only to report its score."""
        return bool(self.record.get("final"))

    @cached_property
    def offline(self) -> bool:
        """Whether it steps no env, so that its frames count samples."""
        demonstrated = get(self.spec, "agent.demos") and get(self.spec, "agent.algorithm.demo_share", 1) == 1
        return bool(demonstrated and not self.train["episodes"].any())

    @cached_property
    def wrappers(self) -> list[Any]:
        wrappers = get(self.spec, "env.wrappers") or []
        return wrappers if isinstance(wrappers, list) else [wrappers]

    @cached_property
    def knows_env_return(self) -> bool:
        """Whether every logged return comes with the one beneath the wrappers."""
        return not self.wrappers or all(
            table.reindex(columns=["env_return"])["env_return"][table["return"].notna()].notna().all()
            for table in (self.train, self.eval)
        )

    @property
    def scored_by(self) -> str:
        """The logged column that is `return` in its sessions, and so in its scores and curves."""
        name = str(self.column or get(self.spec, "meta.score.name", "return"))
        return "env_return" if name == "return" and self.unwrapped and self.wrappers and self.knows_env_return else name

    @property
    def sign(self) -> int:
        """Times this, a higher score is better."""
        return -1 if get(self.spec, "meta.score.mode") == "min" else 1

    @property
    def merit(self) -> float:
        return self.sign * self.score.value

    @property
    def merits(self) -> list[float]:
        return [self.sign * score for score in self.scores]

    @property
    def own_columns(self) -> list[str]:
        """The user's metrics, and any others beside the return that only some runs have."""
        names = dict.fromkeys([*self.eval.columns, *self.train.columns])
        return [name for name in names if name.startswith(("info.", "return_vs_"))]

    def showing(self, column: str) -> "TrialResult":
        """The same rows, with another column in place of its score's."""
        return self._with(column=column, sessions=[session.showing(column) for session in self.sessions])

    @property
    def random_return(self) -> float | None:
        """It is measured through the wrappers, so is unknown beneath them."""
        return self.record.get("random_return") if self.scored_by == "return" else None

    def viewed(self, *, unwrapped: bool) -> "TrialResult":
        """The same rows, scored beneath the wrappers or through them."""
        if unwrapped == self.unwrapped:
            return self
        return self._with(unwrapped=unwrapped)

    def pooled(self, others: Sequence["TrialResult"]) -> "TrialResult":
        """For a comparison, with the sessions of trials that differ only in their seeds. A shared seed counts once.

        If any session failed, it has no score. That of the survivors would reward failing on the hard seeds.
        """
        sessions: list[SessionResult] = []
        scores, seeds = {}, set[int | None]()
        for trial in (self, *others):
            for session in (one for one in trial.sessions if one.seed is None or one.seed not in seeds):
                if session.number in trial.seed_scores:
                    scores[len(sessions)] = trial.seed_scores[session.number]
                sessions.append(replace(session, number=len(sessions)))
            seeds.update(session.seed for session in trial.sessions)
        worst = min((self, *others), key=lambda trial: (trial.status != "failed", trial.finished))
        strict = any(session.status == "failed" for session in sessions)
        outcome = {"status": worst.status, "stop_reason": worst.stop_reason, "strict": strict}
        return self._with(sessions=sessions, seed_scores={} if strict else scores, **outcome)

    def _with(self, **attributes: Any) -> "TrialResult":
        view = copy.copy(self)
        for name in ("sessions", "seed_scores", "score", "iqm", "mean_return", "metrics", "_closing_returns"):
            vars(view).pop(name, None)
        vars(view).update(attributes)
        return view

    @cached_property
    def train(self) -> pd.DataFrame:
        return read_log(self.path / "train.csv")

    @cached_property
    def eval(self) -> pd.DataFrame:
        return read_log(self.path / "eval.csv")

    @cached_property
    def sessions(self) -> list[SessionResult]:
        records = {record["session"]: record for record in self.record.get("sessions", [])}
        logged = {int(number) for table in (self.train, self.eval) for number in table["session"].unique()}
        numbers = sorted(logged | set(records))
        logs = (_split(table, numbers, self.scored_by) for table in (self.train, self.eval))
        return [
            SessionResult(
                n, records.get(n, {}).get("seed"), records.get(n, {}).get("status", self.status), train, evaluation
            )
            for n, train, evaluation in zip(numbers, *logs, strict=True)
        ]

    @property
    def sound_sessions(self) -> list[SessionResult]:
        return [] if self.strict else [session for session in self.sessions if session.status != "failed"]

    @property
    def failed_sessions(self) -> int:
        return sum(session.status == "failed" for session in self.sessions)

    @property
    def finished(self) -> bool:
        """Whether it trained for as long as its spec asked."""
        return self.status == "done" or (self.status == "stopped" and self.stop_reason == "stop_at_return")

    @property
    def outcome(self) -> str:
        """The status, with the reason for a stop."""
        if self.status != "stopped" or not self.stop_reason:
            return self.status
        return "pruned" if self.stop_reason == "pruned" else f"stopped ({self.stop_reason})"

    @property
    def evaluated(self) -> bool:
        return not self.eval.empty

    @property
    def frames(self) -> int:
        return max((session.frames for session in self.sessions), default=0)

    @property
    def wall_t(self) -> float:
        return float(max((session.train["wall_t"].max(initial=0) for session in self.sessions), default=0))

    @cached_property
    def seed_scores(self) -> dict[int, float]:
        """The independent scores, by session: the workers of a shared model give one between them."""
        scores = {s.number: float(s.eval["return"][-1]) for s in self.sound_sessions if len(s.eval["return"])}
        if not (self.evaluated and get(self.spec, "meta.eval.episodes", 1)):
            scores = self._closing_returns | scores
        return {min(scores): float(np.mean(list(scores.values())))} if scores and self.shared_model else scores

    @property
    def scores(self) -> list[float]:
        return list(self.seed_scores.values())

    @cached_property
    def score(self) -> Estimate:
        return mean_interval(self.scores)

    @cached_property
    def iqm(self) -> Estimate:
        return iqm_interval(self.scores)

    @property
    def scored(self) -> bool:
        return self.status != "failed" and not math.isnan(self.score.value)

    @property
    def train_return(self) -> float:
        return float(np.mean(list(self._closing_returns.values()))) if self._closing_returns else math.nan

    @cached_property
    def mean_return(self) -> float:
        """Over all of training, times `sign`, or minus infinity. It breaks ties, as at a ceiling."""
        known = [returns[~np.isnan(returns)] for returns in (s.train["return"] for s in self.sound_sessions)]
        means = [self.sign * returns.mean() for returns in known if len(returns)]
        return float(np.mean(means)) if means else -math.inf

    @cached_property
    def metrics(self) -> dict[str, float]:
        baseline = (self.random_return or 0) if self.scored_by == "return" else math.nan
        metrics = trial_metrics([session.train for session in self.sound_sessions], baseline)
        return metrics | {"consistency": math.nan} if self.shared_model else metrics

    @cached_property
    def _closing_returns(self) -> dict[int, float]:
        return {s.number: closing_return(s.train) for s in self.sound_sessions if s.train["episodes"].any()}


def read_trials(run_path: Path) -> list[TrialResult]:
    """The trials now in a run folder, in order."""
    trials = {number: TrialResult(run_path, number) for number in numbered_folders(run_path, "t")}
    for trial in trials.values():
        if trial.retrain_of is not None and (original := trials.get(trial.retrain_of)):
            original.retrained = True
            if trial.finished and trial.scored:
                original.runoff, original.retraining = original.runoff if trial.is_final else trial, trial
    return list(trials.values())


def varies_wrappers(paths: Iterable[str]) -> bool:
    return any(f"{path}.".startswith("env.wrappers.") for path in paths)


def searched_paths(trials: list[TrialResult]) -> list[str]:
    return list(dict.fromkeys(path for trial in trials for path in trial.searched))


def _split(table: pd.DataFrame, numbers: list[int], scored_by: str) -> list[Columns]:
    """Each session's rows as arrays, in frame order, with NaN in place of infinities."""
    values = table.to_numpy(dtype=float)[np.argsort(table["frame"].to_numpy(), kind="stable")]
    values[np.isinf(values)] = np.nan
    if SUCCESS in table:  # an env may say nothing of a failure, and then a row may have had none to count
        success, returns = (values[:, list(table.columns).index(name)] for name in (SUCCESS, "return"))
        success[np.isnan(success) & ~np.isnan(returns)] = 0
    sessions = values[:, list(table.columns).index("session")]
    logs = [dict(zip(table.columns, values[sessions == number].T, strict=True)) for number in numbers]
    return [_showing(log | {"logged return": log["return"]}, scored_by) for log in logs]


def _showing(log: Columns, column: str) -> Columns:
    return {**log, "return": log.get("logged return" if column == "return" else column, log["frame"] * np.nan)}
