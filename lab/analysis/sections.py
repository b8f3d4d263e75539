"""Parts that the reports of a run and of a comparison share."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lab.analysis.page import Cell, Page, Row, Tone
from lab.analysis.statistics import Estimate, probability_of_improvement, verdict
from lab.analysis.trial import Trial
from lab.analysis.wording import counted

ENOUGH_SEEDS = 4  # the fewest a side at which a clean sweep is unlikely to be chance
VERDICT_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
PAIRWISE_CAPTION = (
    "The probability that a session of the row scores above one of the column, with its 95% interval. "
    "The verdict is a permutation test at the 5% level, not corrected for the number of pairs. With few sessions "
    "the interval is too narrow, so go by the verdict."
)

ScoresByEnv = Mapping[str, Sequence[float]]


def status_cell(text: str) -> Cell:
    return Cell(text, tone="bad" if text == "failed" else "" if text == "done" else "muted")


def add_pairwise(page: Page, contenders: Mapping[str, ScoresByEnv]) -> None:
    """A table of each contender's chance of beating each other one, over the envs that the two share."""
    blanks: Row = {f"vs {name}": "" for name in contenders}
    rows: dict[str, Row] = {name: {"": name, **blanks} for name in contenders}
    for first, second in itertools.combinations(contenders, 2):
        envs = [env for env in contenders[first] if env in contenders[second]]
        ours, theirs = ([contenders[name][env] for env in envs] for name in (first, second))
        chance, outcome = probability_of_improvement(ours, theirs), verdict(ours, theirs)
        opposite = {"better": "worse", "worse": "better"}.get(outcome, outcome)
        rows[first][f"vs {second}"] = _chance_cell(chance, outcome)
        rows[second][f"vs {first}"] = _chance_cell(
            Estimate(1 - chance.value, 1 - chance.high, 1 - chance.low), opposite
        )
    page.table(list(rows.values()))


def seed_warning(trials: Sequence[Trial]) -> str | None:
    """What to bear in mind about scores that rest on few seeds."""
    if any(trial.shared_model for trial in trials):
        return "Sessions that train one shared model count as one seed, so their score has no interval."
    fewest = min((len(trial.scores) for trial in trials if trial.scores), default=ENOUGH_SEEDS)
    if fewest >= ENOUGH_SEEDS:
        return None
    effect = "it has no interval" if fewest == 1 else "its interval is likely too narrow"
    return (
        f"Too few sessions to tell how much results vary: where a score rests on {counted(fewest, 'session')}, "
        f"{effect}. Set meta.max_session to {ENOUGH_SEEDS} or more."
    )


def add_errors(page: Page, errors: Sequence[Mapping[str, Any]]) -> None:
    rows: list[Row] = []
    places = [key for key in ("run", "trial", "session", "env", "frame", "field") if _any_has(errors, key)]
    for error in errors:
        row: Row = {key.capitalize(): "" if error.get(key) is None else error[key] for key in places}
        row["Message"] = Cell(str(error.get("message", "")), tone="prose")
        if row not in rows:  # a run's record repeats its trials' errors
            rows.append(row)
    if rows:
        page.heading("Errors")
        page.table(rows)


def _any_has(errors: Sequence[Mapping[str, Any]], key: str) -> bool:
    return any(error.get(key) is not None for error in errors)


def _chance_cell(chance: Estimate, outcome: str) -> Cell:
    if math.isnan(chance.value):
        return Cell("n/a", tone="muted")
    bounds = "n/a" if math.isnan(chance.low) else f"{abs(chance.low):.2f}, {abs(chance.high):.2f}"
    return Cell(f"{chance.value:.2f} [{bounds}]\n{outcome}", chance.value, VERDICT_TONES.get(outcome, "muted"))
