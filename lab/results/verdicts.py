"""Whether a policy beats the user's rules and keeps within their limits, in validation and in the test."""

import math
from collections.abc import Iterable
from typing import Literal

import pandas as pd
from pydash import get

from lab.results.statistics import Estimate, mean_interval
from lab.results.trial import TrialResult
from lab.results.wording import brief, number

Stage = Literal["eval", "test"]


def policy_scores(trial: TrialResult, stage: Stage, column: str | None = None) -> pd.Series:
    """By session: the final policy's last evaluation, or the best policy's test."""
    if stage == "eval":
        return pd.Series(trial.viewed(column=column or trial.column).seed_scores, dtype=float)
    scores = trial.test.get(column or trial.scored_by, pd.Series(dtype=float))
    return _independent(trial, scores)


def rule_scores(trial: TrialResult, stage: Stage, column: str | None = None) -> dict[str, pd.Series]:
    """By label, what each rule got in each session's episodes."""
    table, column = trial.baselines[trial.baselines["stage"] == stage], column or trial.scored_by
    rules = table.groupby("baseline", sort=False) if column in table else []
    return {str(label): _independent(trial, own.set_index("session")[column]) for label, own in rules}


def _independent(trial: TrialResult, scores: pd.Series) -> pd.Series:
    return pd.Series({scores.index.min(): scores.mean()}) if trial.shared_model and len(scores) else scores


def rule_estimates(trials: Iterable[TrialResult], column: str | None = None) -> dict[str, Estimate]:
    """Of each rule on one task, from the first of these trials whose episodes it played."""
    found: dict[str, Estimate] = {}
    for trial in trials:
        for label, scores in rule_scores(trial, "eval", column).items():
            found.setdefault(label, mean_interval(scores))
    return found


def gains(trial: TrialResult, stage: Stage) -> dict[str, Estimate]:
    """How much better than each rule it does, from each session's difference on the same episodes."""
    own, found = policy_scores(trial, stage), {}
    for label, theirs in rule_scores(trial, stage).items():
        ahead = trial.sign * (own - theirs).dropna()
        found[label] = mean_interval(ahead.where(ahead.abs() > 1e-7 * theirs.abs().max(), 0.0))  # logs are rounded
    return found


def levels(trials: list[TrialResult], log: str, column: str | None = None) -> dict[str, float]:
    """The flat lines of a chart of these trials: a random policy, the rules, and a limit."""
    random = [x for trial in trials if (x := trial.random_return) is not None and column in (None, "return")]
    column = column or next((trial.scored_by for trial in trials), "return")
    found = {"Random policy": sum(random) / len(random)} if random else {}
    played_here = (trial for trial in trials if log == "eval" or not get(trial.spec, "meta.eval.env"))
    found |= {f"Rule: {brief(label)}": x.value for label, x in rule_estimates(played_here, column).items()}
    limits = {f"info.{key}": x for trial in trials for key, x in trial.limits.items()}
    found["Limit"] = limits.get(column, math.nan)
    return {label: x for label, x in found.items() if math.isfinite(x)}


def _verdict(trial: TrialResult, stage: Stage) -> str:
    """A sentence for each rule and each limit, or nothing if there are none."""
    sentences, where = [], "In the test" if stage == "test" else "In validation"
    if stage == "test" and trial.test.empty:
        return ""
    for label, gain in gains(trial, stage).items():
        outcome = "beats" if gain.low > 0 else "falls short of" if gain.high < 0 else "cannot be told from"
        outcome = "needs more sessions to be judged against" if math.isnan(gain.low) else outcome
        broken = [
            key for key, x in trial.limits.items() if _mean(rule_scores(trial, stage, f"info.{key}").get(label)) > x
        ]
        caveat = f" The rule is over the limit on {brief(broken[0])}." if broken else ""
        sentences.append(
            f'The policy {outcome} the rule "{brief(label)}": its gain on the same episodes is {gain}.{caveat}'
        )
    for key, limit in trial.limits.items():
        if not math.isnan((cost := mean_interval(policy_scores(trial, stage, f"info.{key}"))).value):
            side = "over" if cost.value > limit else "within"
            doubt = ", though the interval reaches beyond it" * (cost.value <= limit < cost.high)
            sentences.append(
                f"The policy's {brief(key)} is {cost}, which is {side} the limit of {number(limit)}{doubt}."
            )
    if stage == "test" and not gains(trial, stage):
        sentences.insert(0, f"The best policies score {mean_interval(policy_scores(trial, stage))}.")
    text = " ".join(sentences)
    return text and f"{where}, {text[0].lower()}{text[1:]}"


def _mean(scores: pd.Series | None) -> float:
    return math.nan if scores is None else float(scores.mean())


def verdicts(trial: TrialResult) -> list[str]:
    """Validation's is from fresh seeds, where the trial has been trained again."""
    return [text for text in (_verdict(trial.retraining or trial, "eval"), _verdict(trial, "test")) if text]
