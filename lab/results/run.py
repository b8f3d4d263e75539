"""One run folder: its trials by task, the rows of its summary, and what its reader must be told."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any

from pydash import pick

from lab.core.errors import SpecError
from lab.results.metrics import METRICS
from lab.results.ranking import is_flattered, no_single_winner, standings_by_task
from lab.results.settings import Identity
from lab.results.significance import ENOUGH_SEEDS
from lab.results.statistics import mean_interval
from lab.results.tasks import ENV_RETURN_NOTE
from lab.results.trial import TrialResult, read_trials, searched_paths
from lab.results.verdicts import gains, policy_scores, verdicts
from lab.results.wording import brief, counted, listed
from lab.store.files import reachable
from lab.store.records import read_record

RESULT_TYPES = {
    **dict.fromkeys(["score", "score_low", "score_high", "iqm", "iqm_low", "iqm_high", "train_return"], "float64"),
    **dict.fromkeys(["sessions", "failed_sessions", "frames"], "int64"),
    **{"wall_t": "float64", "stop_reason": "object", "retrain_of": "Int64"},
    **dict.fromkeys(["retrain_score", "retrain_score_low", "retrain_score_high", *METRICS], "float64"),
}


class RunResult:
    """Raises SpecError if the folder is not a run's, or if its format is too new."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = folder = reachable(path)
        self.record, self.spec = read_record(folder / "run.json"), read_record(folder / "spec.json")
        if not (self.record and self.spec):
            lacks = f"it has no {'spec' if self.record else 'run'}.json"
            reason = lacks if folder.is_dir() else "it is a file" if folder.exists() else "not found"
            hint = "Give a folder that a run wrote, such as data/<name>_<timestamp>."
            raise SpecError(f"{folder} is not a run folder: {reason}. {hint}")
        self.name: str = self.spec["name"]
        self.status: str = self.record["status"]
        self.errors: list[dict[str, Any]] = self.record["errors"]
        self.changed_files = list(dict.fromkeys(change["file"] for change in self.record.get("code_changes", [])))

    @cached_property
    def trials(self) -> list[TrialResult]:
        return read_trials(self.path)

    @cached_property
    def identity(self) -> Identity:
        """The only reader of these keys of run.json. Format 1 has none, so its copies of the code stand in."""
        data = self.record.get("demos", {}) | self.record.get("init_from", {})
        if "code" in self.record:
            agent, env = (self.record["code"].get(role, {}) for role in ("agent", "env"))
            return Identity(agent | env, frozenset(agent), frozenset(env), data)
        try:
            copies = sorted(self.path.glob("imports/*.py"))
            return Identity({one.name: hashlib.sha256(one.read_bytes()).hexdigest() for one in copies}, data=data)
        except OSError as error:
            raise SpecError(f"Cannot read {error.filename}: {error.strerror}. It tells this run from others.") from None

    @property
    def is_search(self) -> bool:
        return self.record["mode"] == "search" or len(self.trials) > 1

    @cached_property
    def tasks(self) -> dict[str, list[TrialResult]]:
        """The trials of each task, best first."""
        return standings_by_task(self.trials)

    @property
    def ranked(self) -> list[TrialResult]:
        return [trial for ordered in self.tasks.values() for trial in ordered]

    @property
    def winners(self) -> dict[str, TrialResult]:
        """The best trial of each task, by a name that is empty where there is but one."""
        return {task * (len(self.tasks) > 1): ordered[0] for task, ordered in self.tasks.items()}

    def verdicts(self) -> list[str]:
        """How the winners do against the user's rules and limits."""
        return [f"{name}: " * bool(name) + text for name, trial in self.winners.items() for text in verdicts(trial)]

    @property
    def test_warning(self) -> str | None:
        text = (
            "The test has been played {} times, with training between. If an earlier result guided that, it flatters."
        )
        return text.format(count) if (count := self.record.get("tests", 0)) > 1 else None

    def summary_rows(self) -> tuple[list[dict[str, Any]], list[str]]:
        """A row for each trial, and the leading columns. Further ones say what the scores are, if that is not plain."""
        rows = {t.number: {**t.searched, "trial": t.number, "status": t.status, **results(t)} for t in self.trials}
        columns = ["status", *searched_paths(self.trials), *RESULT_TYPES]
        if any("variant" in trial.record for trial in self.trials):
            for trial in self.trials:
                rows[trial.number] |= pick(trial.record, "variant", "env")
                rows[trial.number]["stage"] = "tuning" if trial.record.get("tuning") else "final"
            return list(rows.values()), ["trial", "variant", "env", "stage", *columns]
        tasks = {trial.number: task for task, ordered in self.tasks.items() for trial in ordered}
        # After a final re-training, or under limits, the winner need not lead any column of scores.
        names_winner = any(trial.is_final or (trial.limits and self.is_search) for trial in self.trials)
        names_column = any(trial.unwrapped or trial.scored_by != "return" for trial in self.trials)
        for trial in self.trials:
            original = trial.number if trial.retrain_of is None else trial.retrain_of
            row, task = rows[trial.number], tasks.get(original, "")
            leads = task in self.tasks and trial is self.tasks[task][0]
            if len(self.tasks) > 1:
                row |= {"task": task, "best_of_task": leads and trial.scored}
            elif names_winner:
                row["winner"] = leads
            if names_column:
                row["scored_by"] = trial.scored_by
        return list(rows.values()), ["trial", *columns]

    def warnings(self) -> list[str]:
        """For the report and the console alike."""
        trials, said = self.trials, [no_single_winner(self.trials), self.test_warning]
        if self.is_search and not any(trial.scored for trial in self.ranked):
            said.append("No trial has a score that counts, so there is no winner.")
        if self.is_search and any(best.scored and (best.runoff or best).excess for best in self.winners.values()):
            said.append("No trial ended within env.constraints. The one that is named as the best came nearest.")
        if any(ordered[0].scored and is_flattered(ordered) for ordered in self.tasks.values()):
            said.append("The best trial's score comes from seeds that helped to choose it, so it is likely too high.")
        if lacking := {trial: count for trial in trials if (count := sum(map(math.isnan, trial.scores)))}:
            names = [f"trial {one.number} ({count} of {len(one.scores)} sessions)" for one, count in lacking.items()]
            said.append(
                f"There is no score where no episode of the last evaluation had {next(iter(lacking)).scored_by}: "
                f"{listed(names, 5)}. Let the env give it in every episode."
            )
        if any(trial.unwrapped and trial.scored_by == "env_return" for trial in trials):
            said.append(ENV_RETURN_NOTE)
        if files := brief(", ".join(self.changed_files), 200):
            said.append(f"This run was resumed with changed code, so its results mix versions of {files}.")
        if failed := sum(trial.failed_sessions for trial in trials):
            total = counted(sum(len(trial.sessions) for trial in trials), "session")
            said.append(f"{failed} of {total} failed. Scores leave failed sessions out.")
        for noun, group in (("trial", self.ranked), ("re-training", [t for t in trials if t.retrain_of is not None])):
            if len(trials) > 1 and (failed := sum(trial.status == "failed" for trial in group)):
                said.append(f"{failed} of {counted(len(group), noun)} failed.")
        return [text for text in said if text]


def seed_warning(trials: Sequence[TrialResult]) -> str | None:
    """What to bear in mind about scores that rest on few seeds."""
    if any(trial.shared_model for trial in trials):
        return "Sessions that train one shared model count as one seed, so their score has no interval."
    if (fewest := min((len(trial.scores) for trial in trials if trial.scores), default=ENOUGH_SEEDS)) >= ENOUGH_SEEDS:
        return None
    effect = "it has no interval" if fewest == 1 else "its interval is wide"
    return (
        f"Too few sessions to tell how much results vary: where a score rests on {counted(fewest, 'session')}, "
        f"{effect}. Set meta.max_session to {ENOUGH_SEEDS} or more."
    )


def results(trial: TrialResult) -> dict[str, Any]:
    """A trial's values for the columns of `RESULT_TYPES` that apply to it, and for the user's own metrics."""
    estimates = {"score": trial.score, "iqm": trial.iqm, **trial.own_scores}
    estimates |= {"retrain_score": trial.retraining.score} if trial.retraining else {}
    estimates |= {f"gain.{label}": gain for label, gain in gains(trial, "eval").items()}
    estimates |= {"test_score": mean_interval(policy_scores(trial, "test"))} if len(trial.test) else {}
    estimates |= {f"test_gain.{label}": gain for label, gain in gains(trial, "test").items()}
    row = {"sessions": len(trial.sessions), "failed_sessions": trial.failed_sessions, **trial.metrics}
    row |= {"frames": trial.frames, "wall_t": trial.wall_t}
    row |= {name: trial.record[name] for name in ("stop_reason", "retrain_of") if trial.record.get(name) is not None}
    return row | {column: x for name, estimate in estimates.items() for column, x in estimate.columns(name).items()}
