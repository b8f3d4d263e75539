"""One trial of a run folder: its sessions, and what they scored."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydash import get, set_

from lab.core.limits import excess
from lab.core.secrecy import masked
from lab.results.metrics import Columns, closing_return, evenly_logged, trial_metrics
from lab.results.settings import Identity, score_sign
from lab.results.statistics import Estimate, aggregate_iqm, mean_interval
from lab.store.files import numbered_folders
from lab.store.logs import read_log, read_results
from lab.store.records import read_record

SUCCESS = "info.is_success"
"""An env may say nothing of a failure, so where others have this column, an empty cell of it is 0."""


class SessionResult(NamedTuple):
    number: int
    seed: int | None
    status: str
    train: Columns
    eval: Columns

    @property
    def frames(self) -> int:
        return int(max(self.train["frame"].max(initial=0), self.eval["frame"].max(initial=0)))


class TrialResult:
    """Reads its logs when they are first needed. A trial that has written nothing yet is running, with no sessions."""

    def __init__(self, run_path: Path, number: int) -> None:
        self.number, self.path = number, run_path / f"t{number}"
        self.record = read_record(self.path / "trial.json")
        self.status: str = self.record.get("status", "running")
        self.stop_reason: str | None = self.record.get("stop_reason")
        self.searched: dict[str, Any] = masked(self.record.get("searched") or {}, apart=True)
        self.retrain_of: int | None = self.record.get("retrain_of")
        self.is_final = bool(self.record.get("final"))  # it trains a search's winner again, only to report its score
        self.shared_model: bool = self.record.get("shared_model", False)
        if not (spec := read_record(self.path / "spec.json")):  # values that make no valid spec were never written
            spec = read_record(run_path / "spec.json")
            for path, value in self.searched.items():
                set_(spec, path, value)
        self.spec: dict[str, Any] = masked(spec, apart=True)
        self.env, self.algorithm = str(get(self.spec, "env.name")), str(get(self.spec, "agent.algorithm.name"))
        self.sign = score_sign(spec)
        wrappers = get(self.spec, "env.wrappers") or []
        self.wrappers: list[Any] = wrappers if isinstance(wrappers, list) else [wrappers]
        self.wrapper_names = tuple(str(get(wrapper, "name", wrapper)) for wrapper in self.wrappers)
        # Whether its returns are taken from beneath the wrappers, as they are where those differ between trials.
        self.unwrapped = any(f"{path}.".startswith("env.wrappers.") for path in self.searched)
        self.column: str | None = None  # one to show in place of its score's
        self.strict = False  # whether a session has failed, and the others therefore do not count
        self.identity = Identity()  # its run's, where it is set against the trials of other runs
        # Its completed runs on fresh seeds, from read_trials: the one that ranks it, and the one that is reported.
        self.runoff: TrialResult | None = None
        self.retraining: TrialResult | None = None
        self.retrained = False  # whether any has begun
        self.retrains = False  # whether it is such a run, of a trial that has not been made longer since
        self.limits: dict[str, float] = get(spec, "env.constraints") or {}
        self.budget = int(get(spec, "env.max_frame") or 0)

    def viewed(self, **attributes: Any) -> "TrialResult":
        """The same logs with other attributes, such as another `column` to score or whether to score `unwrapped`."""
        if all(getattr(self, name) is value for name, value in attributes.items()):
            return self
        view = copy.copy(self)
        for name in ("sessions", "seed_scores", "score", "mean_return", "metrics", "excess", "_closing_returns"):
            vars(view).pop(name, None)
        vars(view).update(attributes)
        return view

    def pooled(self, trials: Sequence["TrialResult"]) -> "TrialResult":
        """With the sessions of these trials, which differ from it only in their seeds. A shared seed counts once.

        If any session failed, it has no score. That of the survivors would reward failing on the hard seeds.
        """
        sessions: list[SessionResult] = []
        scores, seeds = {}, set[int | None]()
        for trial in trials:
            for session in (one for one in trial.logged_sessions if one.seed is None or one.seed not in seeds):
                if session.number in trial.seed_scores:
                    scores[len(sessions)] = trial.seed_scores[session.number]
                sessions.append(session._replace(number=len(sessions)))
            seeds.update(session.seed for session in trial.sessions)
        worst = min(trials, key=lambda trial: (trial.status != "failed", trial.finished))
        strict = any(session.status == "failed" for session in sessions)
        outcome = {"status": worst.status, "stop_reason": worst.stop_reason, "strict": strict}
        return self.viewed(logged_sessions=sessions, seed_scores={} if strict else scores, **outcome)

    @cached_property
    def train(self) -> pd.DataFrame:
        return read_log(self.path / "train.csv")

    @cached_property
    def eval(self) -> pd.DataFrame:
        return read_log(self.path / "eval.csv")

    @cached_property
    def logged_sessions(self) -> list[SessionResult]:
        known = {own["session"]: (own.get("seed"), own["status"]) for own in self.record.get("sessions", [])}
        numbers = sorted({*known, *(int(n) for table in (self.train, self.eval) for n in table["session"].unique())})
        logs = zip(numbers, _split(self.train, numbers), _split(self.eval, numbers), strict=True)
        return [SessionResult(n, *known.get(n, (None, self.status)), train, played) for n, train, played in logs]

    @cached_property
    def sessions(self) -> list[SessionResult]:
        """With the column that it is scored by as their `return`, and so in its scores and curves."""

        def scored(log: Columns, column: str = self.scored_by) -> Columns:
            displaced = {} if column == "return" else {"return itself": log["return"]}
            return {**log, **displaced, "return": log.get(column, log["frame"] * np.nan)}

        return [one._replace(train=scored(one.train), eval=scored(one.eval)) for one in self.logged_sessions]

    @property
    def sound_sessions(self) -> list[SessionResult]:
        return [] if self.strict else [session for session in self.sessions if session.status != "failed"]

    @property
    def drawn_sessions(self) -> list[SessionResult]:
        return self.sound_sessions or self.sessions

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

    @cached_property
    def offline(self) -> bool:
        """Whether it steps no env, so that its frames count samples."""
        demonstrated = get(self.spec, "agent.demos") and get(self.spec, "agent.algorithm.demo_share", 1) == 1
        return bool(demonstrated and not self.train["episodes"].any())

    @property
    def frames(self) -> int:
        return max((session.frames for session in self.sessions), default=0)

    @property
    def wall_t(self) -> float:
        return float(max((session.train["wall_t"].max(initial=0) for session in self.sessions), default=0))

    @cached_property
    def knows_env_return(self) -> bool:
        """Whether every logged return comes with the one beneath the wrappers."""
        return not self.wrappers or all(
            table.reindex(columns=["env_return"])["env_return"][table["return"].notna()].notna().all()
            for table in (self.train, self.eval)
        )

    @property
    def scored_by(self) -> str:
        name = str(self.column or get(self.spec, "meta.score.name", "return"))
        return "env_return" if name == "return" and self.unwrapped and self.wrappers and self.knows_env_return else name

    @property
    def random_return(self) -> float | None:
        """It is measured through the wrappers, so is unknown beneath them."""
        return self.record.get("random_return") if self.scored_by == "return" else None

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

    @property
    def peak(self) -> Estimate:
        """Of each session's best evaluation, whose policy is its best.pt. Having been picked, it flatters."""
        ranked = (
            [(-over, self.sign * x) for over, x in zip(self.excesses(one), one.eval["return"], strict=True) if x == x]
            for one in self.sound_sessions
        )
        return mean_interval([self.sign * max(own)[1] for own in ranked if own])

    def excesses(self, session: SessionResult) -> list[float]:
        """Of each of a session's evaluations."""
        costs = {name: x.tolist() for name, x in session.eval.items() if name.removeprefix("info.") in self.limits}
        return [
            excess(self.limits, {name: x[row] for name, x in costs.items()})
            for row in range(len(session.eval["frame"]))
        ]

    @property
    def iqm(self) -> Estimate:
        return aggregate_iqm([self.scores])

    @property
    def own_scores(self) -> dict[str, Estimate]:
        """Of the user's metrics and the returns against opponents; and of the return, if that is not the score."""
        own = [name for name in dict.fromkeys([*self.eval, *self.train]) if name.startswith(("info.", "return_vs_"))]
        columns = ["return"] * (self.scored_by not in ("return", "env_return")) + own
        return {column: self.viewed(column=column).score for column in columns}

    @cached_property
    def excess(self) -> float:
        """By what share its final policies are over their worst limit, on average."""
        return (
            excess(self.limits, {name: score.value for name, score in self.own_scores.items()}) if self.limits else 0.0
        )

    @cached_property
    def test(self) -> pd.DataFrame:
        """By session. It is empty unless this trial was tested."""
        return read_results(self.path / "test.csv").fillna({SUCCESS: 0}).set_index("session")

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """The rows of baselines.csv that have its sessions' episodes."""
        table = read_results(self.path.parent / "baselines.csv") if get(self.spec, "meta.baselines") else pd.DataFrame()
        return (
            table[table["trial"] == int(self.path.name[1:])].fillna({SUCCESS: 0})
            if "trial" in table
            else pd.DataFrame(columns=["baseline", "stage", "session"])
        )

    @property
    def scored(self) -> bool:
        """Whether it has a score that may win."""
        return self.status != "failed" and not math.isnan(self.score.value)

    @property
    def merit(self) -> float:
        return self.sign * self.score.value

    @property
    def merits(self) -> list[float]:
        return [self.sign * score for score in self.scores]

    @cached_property
    def mean_return(self) -> float:
        """Over all of training, times `sign`, or minus infinity. It breaks ties, as at a ceiling."""
        known = [returns[~np.isnan(returns)] for returns in (s.train["return"] for s in self.sound_sessions)]
        means = [self.sign * returns.mean() for returns in known if len(returns)]
        return float(np.mean(means)) if means else -math.inf

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Those of METRICS, and the closing `train_return`."""
        baseline = (self.random_return or 0) if self.scored_by == "return" else math.nan
        frequency = get(self.spec, "meta.log_frequency") if get(self.spec, "meta.defaults", "1.1") != "1.1" else 0
        metrics = trial_metrics([evenly_logged(session.train, frequency) for session in self.sound_sessions], baseline)
        metrics["train_return"] = float(np.mean(list(self._closing_returns.values()) or math.nan))
        return metrics | {"consistency": math.nan} if self.shared_model else metrics

    @cached_property
    def _closing_returns(self) -> dict[int, float]:
        return {s.number: closing_return(s.train) for s in self.sound_sessions if s.train["episodes"].any()}


def read_trials(run_path: Path) -> list[TrialResult]:
    """The trials now in a run folder, in order."""
    trials = {number: TrialResult(run_path, number) for number in numbered_folders(run_path, "t")}
    for trial in trials.values():
        if trial.retrain_of is not None and (original := trials.get(trial.retrain_of)):
            if trial.budget in original.record.get("earlier_budgets", ()):
                continue
            original.retrained = trial.retrains = True
            if trial.finished and trial.scored:
                original.runoff, original.retraining = original.runoff if trial.is_final else trial, trial
    return list(trials.values())


def searched_paths(trials: Sequence[TrialResult]) -> list[str]:
    return list(dict.fromkeys(path for trial in trials for path in trial.searched))


def _split(table: pd.DataFrame, numbers: list[int]) -> list[Columns]:
    """Each session's rows as arrays, in frame order, with NaN in place of infinities."""
    values = table.to_numpy(dtype=float)[np.argsort(table["frame"].to_numpy(), kind="stable")]
    log = dict(zip(table.columns, np.where(np.isinf(values), np.nan, values).T, strict=True))
    if SUCCESS in log:  # but not in a row in which no episode ended
        log[SUCCESS][np.isnan(log[SUCCESS]) & ~np.isnan(log["return"])] = 0
    rows = (np.flatnonzero(log["session"] == number) for number in numbers)
    return [{name: column[own] for name, column in log.items()} for own in rows]
