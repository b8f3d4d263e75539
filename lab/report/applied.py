"""The sections of a page that say whether to use a policy: against the rules, in the test, and what it does."""

import math
from collections.abc import Mapping
from typing import Any

from lab.report.chart import GREY, Axis, Chart, Mark, Panel, colour, row_axis, row_height
from lab.report.page import Page
from lab.report.table import Row, TableCell
from lab.results.statistics import mean_interval
from lab.results.trial import TrialResult
from lab.results.verdicts import Stage, gains, policy_scores, rule_scores
from lab.results.wording import brief
from lab.store.records import read_json

MOST_TRACED, MOST_BARS = 4, 16
STAGES: dict[Stage, tuple[str, str]] = {
    "eval": (
        "Validation against the rules",
        "Each session's final policy, and each rule on the very episodes of that session's last evaluation.",
    ),
    "test": (
        "Test",
        "Each session's best policy, on episodes that were played only after every choice had been made. Any rule "
        "played the same ones.",
    ),
}


def add_stages(page: Page, named: Mapping[str, TrialResult]) -> None:
    """Of trials that have been chosen, by the names that tell them apart."""
    for stage, (heading, text) in STAGES.items():
        shown = {name: (trial.retraining or trial) if stage == "eval" else trial for name, trial in named.items()}
        if rows := [row for name, trial in shown.items() for row in _stage_rows(name, trial, stage)]:
            page.section(heading, f"{text} Brackets hold 95% intervals over the sessions.", rows)


def _stage_rows(name: str, trial: TrialResult, stage: Stage) -> list[Row]:
    gained = gains(trial, stage)
    if not (gained if stage == "eval" else len(trial.test)):
        return []
    rows: dict[str, Row] = {"": {"Played by": name or "The policy"}}
    rows |= {label: {"Played by": f"Rule: {brief(label)}"} for label in gained}
    for column in dict.fromkeys([trial.scored_by, *trial.own_scores, "length"]):
        limit = trial.limits.get(column.removeprefix("info.")) if column.startswith("info.") else None
        scores = {"": policy_scores(trial, stage, column), **rule_scores(trial, stage, column)}
        for label, estimate in ((label, mean_interval(own)) for label, own in scores.items() if len(own)):
            is_over = limit is not None and estimate.value > limit
            heading = column if limit is None else f"{column} (limit {limit:g})"
            rows[label][heading] = TableCell(str(estimate), estimate.value, "bad" if is_over else "")
    for label, gain in gained.items():
        tone: Any = "good" if gain.low > 0 else "bad" if gain.high < 0 else ""
        rows[label]["The policy's gain"] = TableCell(str(gain), gain.value, tone)
    return list(rows.values())


def add_behaviour(page: Page, named: Mapping[str, TrialResult]) -> None:
    traced = [(name, trial) for name, trial in named.items() if (trial.path / "behaviour.json").is_file()]
    for name, trial in traced[:MOST_TRACED]:
        found, suffix = read_json(trial.path / "behaviour.json"), f"_t{trial.path.name[1:]}" * (len(traced) > 1)
        whose = f"--trial {trial.path.name[1:]} --session {found['session']}"
        text = f"The best policy of session {found['session']} played {found['of']} episodes of the evaluation env."
        page.section("What the policy does" + f": {name}" * bool(name), text)
        for index, sample in enumerate(found["samples"], start=1):
            page.section(
                f"{sample['title']}, from seed {sample['seed']}",
                _traces_chart(sample, f"episode{index}{suffix}"),
                level=3,
            )
        worst = [one | {"seed": str(one["seed"])} for one in found["worst"]]
        rows = [{key: math.nan if x is None else x for key, x in one.items()} for one in worst]
        page.section(
            "The worst episodes", f"To play one again: run_lab.py RUN enjoy {whose} --seed SEED", rows, level=3
        )
        if found["inputs"]:
            page.section("What it depends on", _inputs_chart(found["inputs"], f"inputs{suffix}"), level=3)


def _traces_chart(sample: Mapping[str, Any], name: str) -> Chart:
    panels = []
    for kind, own in sample["traces"][""].items():
        for feature in own:
            marks = []
            for index, (label, traces) in reversed(list(enumerate(sample["traces"].items()))):
                values = [math.nan if x is None else x for x in traces[kind][feature]]
                shade, player = (colour(index), f"Rule: {brief(label)}") if label else (colour(0), "The policy")
                marks.append(Mark(range(len(values)), values, shade, player, size=1.2 if label else 1.8))
            title = "Action: " * (kind == "action" and not feature.startswith(kind)) + brief(feature)
            panels.append(Panel(title, Axis("Step"), Axis(), marks))
    return Chart(name, "All start from the same seed.", panels, height=0.62, columns=3, on_paper=False)


def _inputs_chart(shares: Mapping[str, float], name: str) -> Chart:
    shown = list(shares.items())[:MOST_BARS]
    notes = [(share, row, f"{share:.2f}") for row, (_, share) in enumerate(shown)]
    bars = [Mark([0, share], [row, row], GREY, hover=[text] * 2, size=16) for share, row, text in notes]
    x = Axis("Change in the action", limits=(0, 1.1 * max(1, *shares.values())))
    caption = (
        "How much the action changes when one input is taken from another step of the two episodes, as a share of "
        "the change when all are. Of inputs that move together, the policy may heed only one."
    )
    panel = Panel("Inputs", x, row_axis([brief(label, 28) for label, _ in shown]), bars, notes)
    return Chart(name, caption, [panel], row_height(len(shown)), on_paper=False)
