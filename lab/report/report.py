"""The report of one run, search or study: summary.csv, report.html and the graphs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pydash import get, group_by, pick

from lab.core.errors import SpecError
from lab.core.secrecy import masked
from lab.report import search_charts as charts
from lab.report.applied import add_behaviour, add_stages
from lab.report.chart import Chart, colour
from lab.report.comparison import add_comparison
from lab.report.explorer import Explorer, Line
from lab.report.figures import write_graphs
from lab.report.findings import add_findings
from lab.report.labels import checked
from lab.report.page import Page
from lab.report.run import LABELS, Run
from lab.report.table import Row, TableCell
from lab.report.tables import (
    PAIRWISE_CAPTION,
    effort_cells,
    errors_table,
    pairwise_table,
    spec_cell,
    status_cell,
    verdict_sentence,
)
from lab.report.trial_charts import frames_axis, losses_chart, returns_chart, trial_charts
from lab.results.comparison import ComparisonResult
from lab.results.metrics import METRICS, closing_return
from lab.results.ranking import is_flattered
from lab.results.run import seed_warning
from lab.results.significance import Significance
from lab.results.statistics import Estimate
from lab.results.tasks import scoring_notes
from lab.results.trial import TrialResult, searched_paths
from lab.results.verdicts import rule_estimates
from lab.results.wording import brief, counted, listed, number, rough, short_paths
from lab.store.files import write_atomic
from lab.store.housekeeping import Pace
from lab.store.records import write_json

GRAPHED_TRIALS, CHARTED_TASKS = 20, 8
STATUS_WARNINGS = {
    "running": "This run had not ended when the report was written. Scores are the latest so far.",
    "interrupted": "This run was interrupted, and can be resumed. Scores are the latest so far.",
    "failed": "This run failed, wholly or in part.",
}


def write_report(
    run_path: str | PathLike[str], graphs: bool = True, *, labels: Mapping[str, str] | None = None, math: bool = False
) -> Path:
    """Write the summary, the report and the `graphs` of a run, finished or not. Returns the report's path."""
    run = Run(run_path)
    if labels := checked(labels, math):
        run.labels = labels
        if not run.study:  # which refuses a name that it lacks
            raise SpecError(
                "--label: renames the variants of a study or a comparison, and this run has none. Remove it."
            )
        write_json(run.path / LABELS, labels)
    write_atomic(run.path / "summary.csv", run.summary_table().csv())
    report = (page := page_of(run)).write(run.path / "report.html")
    if graphs:
        _write_graphs(run, page.filed + page.drawn)
    return report


def page_of(run: Run) -> Page:
    page = Page(run.name)
    if run.study:
        _add_study(page, run, run.study)
    else:
        _add_run(page, run)
    page.section("Provenance")
    page.folded_json("Spec", masked(run.spec))
    provenance = pick(run.record, "seeds", "versions", "git_commit", "code", "code_changes")
    page.folded_json("Seeds, versions and commit", provenance)
    return page


def _add_opening(page: Page, run: Run, subject: str) -> None:
    facts = [subject, run.record["mode"], run.status, run.record.get("created"), *get(run.spec, "meta.tags", [])]
    page.section("", " · ".join(map(str, filter(None, facts))), str(get(run.spec, "meta.notes") or ""))
    if run.status == "running":
        page.live(Pace.read(run.path))
    page.warn(STATUS_WARNINGS.get(run.status))


def _add_study(page: Page, run: Run, result: ComparisonResult) -> None:
    _add_opening(page, run, f"{counted(len(result.variants), 'variant')} on {counted(len(result.tasks), 'env')}")
    page.warn(run.test_warning)
    add_comparison(page, result, run.path)
    for index, task in enumerate(list(result.tasks)[:CHARTED_TASKS], start=1):
        lines = [(one.label, colour(one.number), one.trials[task]) for one in result.variants if task in one.trials]
        page.filed.append(replace(losses_chart(lines, f"losses_env{index}"), subject=brief(task, 80), on_paper=False))
    names = {trial.number: entry.label for entry in result.entries for trial in (entry.trial, *entry.candidates)}
    if errors := [{"run": names.get(error.get("trial", -1))} | error for error in run.errors]:
        page.section("Errors", errors_table(errors))


def _add_run(page: Page, run: Run) -> None:
    trials = run.ranked or [TrialResult(run.path, 0)]
    envs = listed(list(dict.fromkeys(trial.env for trial in trials)), 5)
    _add_opening(page, run, f"{get(run.spec, 'agent.algorithm.name')} on {envs}")
    page.headline(
        *(verdict_sentence(own, task * (len(run.tasks) > 1)) for task, own in list(run.tasks.items())[:CHARTED_TASKS])
    )
    page.headline(*run.verdicts())
    page.section("", *scoring_notes(trials[0]))
    if len(run.tasks) > 1:
        page.section("", [_task_row(task, ordered) for task, ordered in run.tasks.items()])
    else:
        page.tiles(_search_tiles(run.ranked) if run.is_search else _trial_tiles(trials[0]))
    page.warn(*run.warnings(), seed_warning([trial for trial in trials if trial.scored] or trials))
    add_findings(page, *run.named_findings, "Trial")
    add_stages(page, run.winners)
    if run.is_search:
        _add_search(page, run)
    else:
        _add_trial(page, trials[0])
    add_behaviour(page, run.winners)
    if errors := [*run.errors, *(error for trial in run.trials for error in trial.record.get("errors", []))]:
        page.section("Errors", errors_table(errors))


def _write_graphs(run: Run, charts: list[Chart]) -> None:
    """A lone trial gets the run's. In a search, the leaders get their returns."""
    folders = {run.path / "graph": charts}
    if run.is_search and not run.study:
        places = sorted((place, trial.number) for ordered in run.tasks.values() for place, trial in enumerate(ordered))
        leaders = {number for _, number in places[:GRAPHED_TRIALS]}
        for trial in run.trials:
            if trial.number in leaders or trial.retrain_of in leaders:
                folders[trial.path / "graph"] = [returns_chart(trial)]
            else:  # one drawn while this trial led would be out of date
                (trial.path / "graph" / "returns.png").unlink(missing_ok=True)
    files = write_graphs(folders, for_paper=bool(run.study))
    for file in files if run.trials and not (run.is_search or run.study) else ():
        write_atomic(run.trials[0].path / "graph" / file.name, file.read_bytes())


def _estimate_tile(name: str, estimate: Estimate) -> tuple[str, str, str]:
    return name, estimate.rounded(estimate.value), f"95% interval {estimate.interval()}"


def _trial_tiles(trial: TrialResult) -> list[tuple[str, str, str]]:
    sessions, frames, time = (cell.text for cell in effort_cells(trial).values())
    return [
        _estimate_tile("Score" if trial.evaluated else "Score (training return)", trial.score),
        _estimate_tile("Interquartile mean", trial.iqm),
        ("Sessions", sessions, trial.outcome),
        (frames_axis([trial]).label, frames, "a session"),
        ("Wall time", time, f"on {trial.record['device']}" if trial.record.get("device") else ""),
    ]


def _search_tiles(ordered: list[TrialResult]) -> list[tuple[str, str, str]]:
    outcomes = ", ".join(f"{count} {name}" for name, count in Counter(trial.outcome for trial in ordered).items())
    count = ("Trials", str(len(ordered)), outcomes)
    if not ordered or not (best := ordered[0]).scored:
        return [count]
    name = "Score in the run-off" if is_flattered(ordered) else "Score on fresh seeds"
    fresh = [_estimate_tile(name, best.retraining.score)] if best.retraining else []
    winner = ("Best trial", str(best.number), f"{best.outcome}, {counted(len(best.sessions), 'session')}")
    return [winner, *fresh, _estimate_tile("Score in the search", best.score), count]


def _task_row(task: str, ordered: list[TrialResult]) -> Row:
    row, best = {"Task": task, "Trials": len(ordered)}, ordered[0]
    if not best.scored:
        return row | {"Best trial": "none"}
    fresh = best.retraining.score if best.retraining else ""
    return row | {"Best trial": str(best.number), "Score in the search": best.score, "Score on fresh seeds": fresh}


def _add_trial(page: Page, trial: TrialResult) -> None:
    page.filed += trial_charts(trial)
    page.explore(Explorer([Line(trial.number, "", colour(0), {trial.env: trial})]))
    if own := [{"Column": name, "At the end": estimate} for name, estimate in trial.own_scores.items()]:
        page.section("Other measures", own)
    sessions = [
        {
            "Session": session.number,
            "Seed": "" if session.seed is None else str(session.seed),
            "Status": status_cell(session.status),
            "Frames": session.frames,
            "Episodes": session.train["episodes"].max(initial=0),
            "Last evaluation": session.eval["return"][-1] if len(session.eval["return"]) else float("nan"),
            "Closing training return": closing_return(session.train),
        }
        for session in trial.sessions
    ]
    page.section("Sessions", sessions)
    baseline = "is unknown, and taken as 0" if trial.random_return is None else f"is {number(trial.random_return)}"
    metrics = [{"Metric": name, "Value": trial.metrics[name], "Meaning": text} for name, text in METRICS.items()]
    page.section("Metrics", f"From the training returns. A random policy's return {baseline}.", metrics)


def _add_search(page: Page, run: Run) -> None:
    text = (
        "The leaders come first, by their run-off on fresh seeds, then the other finished trials, then those cut "
        "short. Brackets hold 95% intervals. Click a heading to sort, and a row to show it in the charts."
    )
    page.section("Ranking" + " within each task" * (len(run.tasks) > 1), text, _ranking_rows(run))
    labels = charts.line_labels(run.ranked)
    leaders = {trial for ordered in run.tasks.values() for trial in charts.highlights(ordered)}
    lines = [
        Line(trial.number, labels[trial], colour(place), {task: trial}, trial.searched, trial in leaders or not leaders)
        for task, ordered in run.tasks.items()
        for place, trial in enumerate(ordered)
    ]
    page.explore(Explorer(lines, parallel=True))
    if len(run.tasks) < 2:
        _add_task(page, run.ranked)
        return
    text = "A higher point may only have had an easier task."
    text += f" Charts follow for the {CHARTED_TASKS} tasks with the most trials." * (len(run.tasks) > CHARTED_TASKS)
    page.section("Raw scores of all tasks", text, charts.values_chart(run.ranked, ranked=False))
    for index, task in enumerate(sorted(run.tasks, key=lambda task: -len(run.tasks[task]))[:CHARTED_TASKS], start=1):
        page.section(f"Task {index}: {task}")
        _add_task(page, run.tasks[task], task, f"_task{index}")


def _ranking_rows(run: Run) -> list[Row]:
    contested = any(sum(trial.retrained for trial in ordered) > 1 for ordered in run.tasks.values())
    retrainings: dict[str, dict[int, Any]] = {}
    for trial in sorted(run.trials, key=lambda trial: not trial.is_final):
        if trial.retrains and trial.retrain_of is not None:
            own = retrainings.setdefault("Run-off" if contested and not trial.is_final else "Fresh seeds", {})
            own[trial.retrain_of] = trial.score if trial.finished and trial.scored else status_cell(trial.outcome)
    names, rows = short_paths(searched_paths(run.trials)), []
    found = group_by(run.named_findings[0], lambda finding: finding.trial)
    for task, ordered in run.tasks.items():
        for place, trial in enumerate(ordered, start=1):
            row: Row = {"Task": task} if len(run.tasks) > 1 else {}
            row["Rank"] = place if trial.scored else ""
            row["Trial"] = TableCell(str(trial.number), trial.number, line=trial.number)
            row["Status"] = status_cell(trial.outcome)
            row |= {heading: own.get(trial.number, "") for heading, own in retrainings.items()}
            row |= {"Score": trial.score, **{names[path]: spec_cell(value) for path, value in trial.searched.items()}}
            kinds = ", ".join(finding.kind.replace("_", " ") for finding in found.get(trial.number, ()))
            row |= {"Findings": TableCell(kinds, tone="bad" if kinds else "")} if found else {}
            row |= {**trial.own_scores, "IQM": trial.iqm, **pick(effort_cells(trial), "Sessions", "Frames")}
            metrics = pick(trial.metrics, "strength", "stability", "consistency")
            rows.append(row | {name.title(): TableCell(rough(value), value) for name, value in metrics.items()})
        for label, score in rule_estimates(ordered).items():
            others = {column: rule_estimates(ordered, column).get(label, "") for column in ordered[0].own_scores}
            rows.append({"Task": task} if len(run.tasks) > 1 else {})
            rows[-1] |= {"Trial": f"Rule: {brief(label)}", "Score": score, **others}
    return rows


def _add_task(page: Page, ordered: list[TrialResult], task: str = "", suffix: str = "") -> None:
    """The charts of the trials that competed. `task` and `suffix` tell them from those of other tasks."""

    def named(part: Any) -> Any:
        return replace(part, name=part.name + suffix, subject=brief(task, 80)) if isinstance(part, Chart) else part

    def add(heading: str, *parts: Any) -> None:
        page.section(heading, *map(named, parts), level=3 if task else 2)

    labels = charts.line_labels(ordered)
    losses = losses_chart([(labels[trial], shade, trial) for trial, shade in charts.highlights(ordered).items()])
    page.filed += map(named, [charts.curves_chart(ordered), losses])
    if not ordered or not (best := ordered[0]).scored or (task and len(ordered) == 1):
        return
    if get(best.spec, "meta.search_scheduler.name") == "pbt":  # no trial has one value to set its score against
        rows = [
            {"From frame": step["frame"]} | {brief(path, 60): spec_cell(step["values"][path]) for path in best.searched}
            for step in charts.winning_schedule(best)
        ]
        add("Lineage and scores", charts.lineage_chart(ordered), charts.leaders_chart(ordered))
        add("Winning schedule", rows, charts.schedule_chart(ordered))
    else:
        kinds = (charts.leaders_chart, charts.importance_chart, charts.values_chart)
        page.filed.append(named(charts.parallel_chart(ordered)))
        add("Scores and searched values", *(chart(ordered) for chart in kinds))
    # Fresh scores are never set against those from the search, which were picked for being high.
    leaders = {trial.number: trial for trial in ordered[: charts.HIGHLIGHTED] if trial.scored}
    fresh = {number: trial.runoff for number, trial in leaders.items() if trial.runoff}
    if len(compared := fresh if len(fresh) > 1 else leaders) > 1:
        test = Significance([{task: trial.merits} for trial in compared.values()])
        table = pairwise_table(test, dict(enumerate(TableCell(f"Trial {number}") for number in compared)))
        add("Head to head" + ", on fresh seeds" * (compared is fresh), PAIRWISE_CAPTION, table)
    values = [{"Searched": brief(path, 80), "Value": spec_cell(value)} for path, value in best.searched.items()]
    shown = best.retraining or best
    returns, *others = (replace(chart, name=f"best_{chart.name}") for chart in trial_charts(shown))
    page.filed += map(named, others)
    add(f"Best trial: {best.number}" + ", on fresh seeds" * (shown is not best), values, returns)
