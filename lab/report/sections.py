"""Parts that the reports of a run and of a comparison share."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lab.report.page import Page, Row, TableCell, Tone
from lab.results.contrasts import ENOUGH_SEEDS, METHOD, ScoresByTask, Significance
from lab.results.statistics import probability_of_improvement
from lab.results.trial import TrialResult
from lab.results.wording import counted

MAX_OPPONENTS = 10  # a table of all pairs would grow with the square of the runs
VERDICT_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
PAIRWISE_CAPTION = (
    "The probability that a session of the row scores above one of the column, with its 95% interval. "
    f"The verdict is {METHOD}. The interval allows for any difference in spread, so it may hold 0.5 where the verdict "
    "is clear."
)


def status_cell(text: str) -> TableCell:
    return TableCell(text, tone="bad" if text == "failed" else "" if text == "done" else "muted")


def add_pairwise(page: Page, contenders: Mapping[str, ScoresByTask]) -> None:
    """A table of each contender's chance of beating each of the leaders, over the tasks that the two share."""
    leaders = sorted(contenders, key=lambda name: -_level(contenders[name]))[:MAX_OPPONENTS]
    if len(leaders) < len(contenders):
        page.text(f"All {len(contenders)} are set against the {len(leaders)} with the highest means.")
    opponents = {name: place for place, name in enumerate(contenders) if name in leaders}
    test = Significance(list(contenders.values()))

    def cell(name: str, row: int, other: str) -> TableCell | str:
        outcome = test.verdict(row, opponents[other])
        return "" if other == name else _chance_cell(contenders[name], contenders[other], outcome)

    rows: list[Row] = [
        {"": name, **{f"vs {other}": cell(name, row, other) for other in opponents}}
        for row, name in enumerate(contenders)
    ]
    page.table(rows)


def seed_warning(trials: Sequence[TrialResult]) -> str | None:
    """What to bear in mind about scores that rest on few seeds."""
    if any(trial.shared_model for trial in trials):
        return "Sessions that train one shared model count as one seed, so their score has no interval."
    fewest = min((len(trial.scores) for trial in trials if trial.scores), default=ENOUGH_SEEDS)
    if fewest >= ENOUGH_SEEDS:
        return None
    effect = "it has no interval" if fewest == 1 else "its interval is wide"
    return (
        f"Too few sessions to tell how much results vary: where a score rests on {counted(fewest, 'session')}, "
        f"{effect}. Set meta.max_session to {ENOUGH_SEEDS} or more."
    )


def add_errors(page: Page, errors: Sequence[Mapping[str, Any]]) -> None:
    rows: list[Row] = []
    places = [key for key in ("run", "trial", "session", "env", "frame", "field") if _any_has(errors, key)]
    for error in errors:
        row: Row = {key.capitalize(): "" if error.get(key) is None else error[key] for key in places}
        row["Message"] = TableCell(str(error.get("message", "")), tone="prose")
        if row not in rows:  # a run's record repeats its trials' errors
            rows.append(row)
    if rows:
        page.heading("Errors")
        page.table(rows)


def _any_has(errors: Sequence[Mapping[str, Any]], key: str) -> bool:
    return any(error.get(key) is not None for error in errors)


def _level(scores: ScoresByTask) -> float:
    means = [fmean(stratum) for stratum in scores.values() if stratum and all(map(math.isfinite, stratum))]
    return fmean(means) if means else -math.inf


def _chance_cell(first: ScoresByTask, second: ScoresByTask, outcome: str) -> TableCell:
    ours, theirs = ([side[task] for task in sorted(first.keys() & second.keys())] for side in (first, second))
    chance = probability_of_improvement(ours, theirs)
    if math.isnan(chance.value):
        return TableCell("n/a", tone="muted")
    bounds = "n/a" if math.isnan(chance.low) else f"{chance.low:.2f}, {chance.high:.2f}"
    return TableCell(f"{chance.value:.2f} [{bounds}]\n{outcome}", chance.value, VERDICT_TONES.get(outcome, "muted"))
