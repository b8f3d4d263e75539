"""The tables that several pages share with the console, and the cells that they are made of."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from rich.console import Console, Group
from rich.text import Text

from lab.report.run import Run
from lab.report.table import ResultTable, Row, TableCell, Tone
from lab.results.comparison import ComparisonResult, Outcome
from lab.results.findings import Finding, summarised
from lab.results.ranking import is_number, trial_labels
from lab.results.significance import METHOD, Significance
from lab.results.tasks import scoring_notes
from lab.results.trial import TrialResult, searched_paths
from lab.results.variants import Variant
from lab.results.verdicts import rule_estimates
from lab.results.wording import brief, counted, duration, exact, listed, short_paths

MOST_ROWS, _MOST_RIVALS = 10, 20
MOST_OPPONENTS = 10  # a table of all pairs would grow with the square of the runs
TONES: dict[str, Tone] = {"best": "best", "tied": "tied", "better": "good", "done": "", "failed": "bad"}
PAIRWISE_CAPTION = (
    "The probability that a session of the row scores above one of the column, with its 95% interval. "
    f"The verdict is {METHOD}. The interval allows for any difference in spread, so it may hold 0.5 where the verdict "
    "is clear."
)


def spec_cell(value: Any) -> TableCell:
    """A spec value, shortened, with all of it as the tooltip."""
    return TableCell(brief(value), value if is_number(value) else None, tooltip=exact(value))


def status_cell(status: str) -> TableCell:
    return TableCell(status, tone=TONES.get(status, "muted"))


def variant_cell(variant: Variant, *tasks: str) -> TableCell:
    """Its label, with its remarks on these tasks, or on all."""
    remark, paths = variant.remark(*tasks), dict.fromkeys(str(entry.run.path) for entry in variant.entries)
    where = f" on {tasks[0]}" if tasks and any(variant.remark(task) != remark for task in variant.by_task) else ""
    remark = remark and f"{variant.label}{where} ({remark})"
    return TableCell(variant.label, remark=remark, tooltip="\n".join(paths), line=variant.number)


def effort_cells(trial: TrialResult) -> dict[str, TableCell]:
    sessions = f"{len(trial.sessions)}" + f" ({trial.failed_sessions} failed)" * bool(trial.failed_sessions)
    return {
        "Sessions": TableCell(sessions, len(trial.sessions)),
        "Frames": TableCell(f"{trial.frames:,}", trial.frames),
        "Wall time": TableCell(duration(trial.wall_t), trial.wall_t),
    }


def verdict_sentence(ordered: list[TrialResult], task: str) -> str:
    """What is known of a task's trials. Fresh scores are never set against those that were picked for being high."""
    if not (best := ordered[0]).scored:
        return ""
    shown, labels = best.retraining or best, trial_labels(ordered)
    if len(ordered) == 1:
        return f"{task and f'{task}: '}The final policies score {best.score}. {peak_sentence(best)}"
    rivals = [one for one in ordered[1:] if one.scored and one.finished and not (one.runoff or one).excess][
        : _MOST_RIVALS - 1
    ]
    tied = set()
    for fresh in (False, True):
        peers = [best, *(trial for trial in rivals if bool(trial.runoff and best.runoff) == fresh)]
        test = Significance([{task: (trial.runoff if fresh and trial.runoff else trial).merits} for trial in peers])
        tied |= {trial for index, trial in enumerate(peers) if index and test.verdict(index, 0) != "worse"}
    numbers = [str(trial.number) for trial in rivals if trial in tied]
    others = f"Trial{'s' * (len(numbers) > 1)} {listed(numbers, 10)} cannot be told from it" if numbers else ""
    others = others or "It is clearly ahead of the others" * bool(rivals)
    scope = f", among the first {_MOST_RIVALS}" * (len(rivals) == _MOST_RIVALS - 1 < len(ordered) - 1)
    values = labels[best].partition(": ")[2]
    lead = f"{task and f'{task}: '}The best is trial {best.number}{values and f' ({values})'}, at {shown.score}"
    return f"{lead}{' on fresh seeds' * (shown is not best)}. {others and f'{others}{scope}. '}{peak_sentence(shown)}"


def peak_sentence(trial: TrialResult) -> str:
    """How its final policies compare with the best that it saved."""
    if math.isnan((peak := trial.peak).value) or math.isnan(trial.score.value):
        return ""
    if peak.rounded(peak.value) == peak.rounded(trial.score.value):
        return "No saved policy did better than the final ones."
    return f"The best saved policies scored {peak} when they were picked, which flatters them."


def errors_table(errors: Sequence[Mapping[str, Any]]) -> ResultTable:
    places, rows = ("run", "trial", "session", "env", "frame", "field"), []
    for error in errors:
        row = {key.capitalize(): error[key] for key in places if error.get(key) is not None}
        if (row := row | {"Message": TableCell(error["message"], tone="prose")}) not in rows:
            rows.append(row)  # a run's record repeats its trials' errors
    return ResultTable(rows, [key for key in map(str.capitalize, places) if any(key in row for row in rows)])


def pairwise_table(test: Significance, names: Mapping[int, TableCell]) -> ResultTable:
    """The chance that each of these samples beats each of the leaders among them, and the verdict."""

    def cell(row: int, column: int) -> TableCell:
        chance, verdict = test.chance(row, column), test.verdict(row, column)
        if math.isnan(chance.value):
            return TableCell("n/a", tone="muted")
        bounds = "n/a" if math.isnan(chance.low) else f"{chance.low:.2f}, {chance.high:.2f}"
        tone = "bad" if verdict == "worse" else TONES.get(verdict, "muted")
        return TableCell(f"{chance.value:.2f} [{bounds}]\n{verdict}", chance.value, tone)

    leaders = sorted(sorted(names, key=lambda index: -test.means.get(index, -math.inf))[:MOST_OPPONENTS])
    rows = [
        {"": name} | {f"vs {names[other].text}": "" if other == row else cell(row, other) for other in leaders}
        for row, name in names.items()
    ]
    caption = f"All {len(names)} are set against the {len(leaders)} with the highest means."
    return ResultTable(rows, caption=caption * (len(leaders) < len(names)))


def scores_table(comparison: ComparisonResult) -> ResultTable:
    """Variants by tasks, as in a paper."""
    variants, columns = comparison.variants, dict(comparison.outcomes)
    if len(columns) > 1:
        columns["IQM (normalised)"] = [Outcome(comparison.aggregates[variant]["iqm"]) for variant in variants]
    # The space keeps this heading apart from an env's.
    rows: list[Row] = [{"Variant ": variant_cell(variant)._replace(remark="")} for variant in variants]
    rules: dict[str, Row] = {}
    for heading, outcomes in columns.items():
        played = comparison.rules.get(heading, {})
        cells = list(_score_cells([*outcomes, *map(Outcome, played.values())]))
        for label, cell in zip(played, cells[len(outcomes) :], strict=True):
            rules.setdefault(label, {"Variant ": f"Rule: {brief(label)}"})[heading] = cell
        for row, variant, cell in zip(rows, variants, cells, strict=False):
            # An aggregate repeats one of its tasks' remarks, so that the note beneath has each once.
            task = heading if heading in comparison.tasks else next(filter(variant.remark, variant.by_task), "")
            row[heading] = cell._replace(remark=variant_cell(variant, task).remark) if cell.text[-1].isdigit() else cell
    trials = [trial for variant in variants for trial in variant.trials.values()]
    counts = sorted({len(trial.scores) for trial in trials if not math.isnan(trial.score.value)}) or [0]
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else counted(counts[0], "seed")
    greedy = {trial.evaluated for trial in trials if trial.scores}
    kind = "Final evaluation" if all(greedy) else "Final" if any(greedy) else "Final training"
    measure = listed(sorted({trial.scored_by.removeprefix("env_") for trial in trials}), 3)
    top = "best" if any(trial.sign < 0 for trial in trials) else "highest"
    key = f"{{best}}: the {top} mean. {{tied}}: not distinguishable from it on that env ({METHOD})."
    return ResultTable(
        [*rows, *rules.values()], (), f"{kind} {measure}: mean ± 95% interval over {seeds}.", key * (len(variants) > 1)
    )


def _score_cells(outcomes: Sequence[Outcome]) -> Iterator[TableCell]:
    """With as many decimals as give a typical margin two digits."""
    margins = [outcome.score.high - outcome.score.value for outcome in outcomes]
    largest = max((abs(one.score.value) for one in outcomes if math.isfinite(one.score.value)), default=0)
    unit = median([margin for margin in margins if margin > largest * 1e-6] or [largest / 10 or 1])
    decimals = min(max(1 - math.floor(math.log10(unit)), 0), 8)
    for (score, _, contrast, remark), margin in zip(outcomes, margins, strict=True):
        text = " ± ".join(f"{round(x, decimals) + 0.0:.{decimals}f}" for x in (score.value, margin) if math.isfinite(x))
        yield TableCell(text or remark or "n/a", score.value, TONES.get(contrast.mark, ""))


def results_table(run: Run) -> Group:
    """What ends a run on the console: the leading trials of each task, and the run's warnings."""
    title = Text(brief(run.name, 80), style="bold")  # a Text is never read as markup
    if run.study:  # with an env in each row, since a terminal is narrow
        said = map(Text, filter(None, [*run.study.verdicts(), run.test_warning]))
        return Group(title, scores_table(run.study).turned("task"), *said, *findings_text(*run.study.findings))
    places = {trial: place for ordered in run.tasks.values() for place, trial in enumerate(ordered)}
    shown, names = sorted(places, key=places.__getitem__)[:MOST_ROWS], short_paths(searched_paths(run.trials))
    retrained, rows = any(trial.retraining for trial in places), []
    for task, trial in ((task, trial) for task, own in run.tasks.items() for trial in own if trial in shown):
        row: Row = ({"task": brief(task, 60)} if len(run.tasks) > 1 else {}) | _outcome_cells(trial)
        row |= {"on fresh seeds": trial.retraining.score if trial.retraining else ""} if retrained else {}
        row |= {name.lower(): cell for name, cell in effort_cells(trial).items() if name == "Frames" or not names}
        values = " ".join(f"{brief(names[path])}={brief(value, 24)}" for path, value in trial.searched.items())
        rows.append(row | ({"searched": values} if names else {}))
    for task, own in run.tasks.items():
        named = {"task": brief(task, 60)} if len(run.tasks) > 1 else {}
        rows += [
            named | {"trial": f"rule: {brief(label)}", "score [95% interval]": x}
            for label, x in rule_estimates(own).items()
        ]
    notes = [f"The first {MOST_ROWS} of {len(places)} trials; summary.csv has them all."] * (len(places) > MOST_ROWS)
    notes += scoring_notes(run.trials[0]) if run.trials else []
    if sum(bool(trial.retraining) for trial in places) > len(run.tasks):
        notes.append("The leaders had a run-off on fresh seeds. Its winner is shown with its score on yet others.")
    winners = [verdict_sentence(own, "") for own in run.tasks.values() if len(run.tasks) == 1 < len(own)]
    ends = [*map(Text, filter(None, [*winners, *run.verdicts()])), *(Text(x, style="yellow") for x in run.warnings())]
    return Group(title, ResultTable(rows, caption="\n".join(notes)), *ends, *findings_text(*run.named_findings))


def findings_text(findings: Sequence[Finding], names: Mapping[int, str]) -> list[Text]:
    """Errors have been logged as they came."""
    lines = summarised([finding for finding in findings if finding.kind != "error"], names, MOST_ROWS)
    more = [Text("docs/troubleshooting.md and the report say what these mean.")] * bool(lines)
    return [*(Text(brief(line, 1000), style="yellow") for line in lines), *more]


def comparison_table(comparison: ComparisonResult) -> ResultTable:
    """What `compare` prints."""
    rows = [
        {"run": variant_cell(variant, task), "task": task, **_outcome_cells(trial)}
        | {name.lower(): cell for name, cell in effort_cells(trial).items()}
        for task in comparison.tasks
        for variant in comparison.variants
        if (trial := variant.trials.get(task))
    ]
    for task, rules in comparison.rules.items():
        rows += [
            {"run": f"rule: {brief(label)}", "task": task, "score [95% interval]": x} for label, x in rules.items()
        ]
    return ResultTable(rows)


def show(table: Group | ResultTable) -> None:
    """In a pipe or a log file, rows are not folded."""
    Console(width=None if Console().is_terminal else 1000).print(table)


def _outcome_cells(trial: TrialResult) -> Row:
    return {"trial": spec_cell(trial.number), "status": trial.outcome, "score [95% interval]": trial.score}
