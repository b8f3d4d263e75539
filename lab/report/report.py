"""The report of one run: summary.csv, report.html and the PNG graphs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pydash import get

from lab.core.secrecy import masked
from lab.report import search_charts
from lab.report.chart import Chart
from lab.report.compare import add_comparison
from lab.report.graphs import write_graphs
from lab.report.page import Page, Row, TableCell, spec_cell
from lab.report.run import Run, load_run
from lab.report.sections import PAIRWISE_CAPTION, add_errors, add_pairwise, seed_warning, status_cell
from lab.report.trial_charts import frames_axis, losses_chart, own_metrics_chart, returns_chart
from lab.results import lineage
from lab.results.lineup import Lineup
from lab.results.metrics import METRICS, closing_return
from lab.results.ranking import FLATTERED, is_flattered, lacking_scores, no_single_winner, standings_by_task
from lab.results.statistics import Estimate
from lab.results.summary import own_scores, write_summary
from lab.results.tasks import ENV_RETURN_NOTE, scoring_notes
from lab.results.trial import TrialResult, read_trials, searched_paths
from lab.results.wording import (
    brief,
    counted,
    duration,
    interval,
    listed,
    mixed_code,
    number,
    session_count,
    short_paths,
)
from lab.store.files import write_atomic
from lab.store.records import read_record

GRAPHED_TRIALS = 20
CHARTED_TASKS = 8
STATUS_WARNINGS = {
    "running": "This run had not ended when the report was written. Scores are the latest so far.",
    "interrupted": "This run was interrupted, and can be resumed. Scores are the latest so far.",
    "failed": "This run failed, wholly or in part. Scores leave failed sessions out.",
}


def write_report(run_path: str | PathLike[str], graphs: bool = True) -> Path:
    """Write the summary, the report and the `graphs` of a run, finished or not. Returns the report's path."""
    run = load_run(run_path)
    record = read_record(run.path / "run.json")
    trials = read_trials(run.path)
    write_summary(run.path / "summary.csv", trials)

    page = Page(str(run.spec.get("name", run.path.name)))
    if "cells" in record:
        return _write_study(page, run, record, graphs)
    envs = list(dict.fromkeys(str(get(spec, "env.name")) for spec in [t.spec for t in trials] or [run.spec]))
    subject = f"{get(run.spec, 'agent.algorithm.name')} on {listed(envs, 5)}"
    _add_opening(page, run, record, subject)
    is_search = record.get("mode") == "search" or len(trials) > 1
    tasks = standings_by_task(trials) if is_search else {"": trials or [TrialResult(run.path, 0)]}
    ordered = [trial for rivals in tasks.values() for trial in rivals]
    if run.changed_files:
        page.warning(mixed_code(run.changed_files))
    if any(trial.unwrapped and trial.scored_by == "env_return" for trial in trials):
        page.warning(ENV_RETURN_NOTE)
    for note in scoring_notes(ordered[0]) if ordered else ():
        page.text(note)
    if len(tasks) > 1:
        _add_tasks_headline(page, tasks, trials)
    elif is_search:
        _add_search_headline(page, ordered)
    else:
        _add_trial_headline(page, ordered[0])
    if warning := seed_warning([trial for trial in ordered if trial.scored] or ordered):
        page.warning(warning)
    if warning := lacking_scores(trials):
        page.warning(warning)
    add_errors(page, [*run.errors, *(error for trial in trials for error in trial.record.get("errors", []))])
    if is_search:
        _add_search(page, tasks, trials)
    else:
        _add_trial(page, ordered[0])
    report = _finish(page, run, record)
    if graphs:
        drawn = write_graphs(run.path / "graph", page.drawn)
        if is_search:
            _write_trial_graphs(tasks, trials)
        for graph in drawn if trials and not is_search else ():
            write_atomic(trials[0].path / "graph" / graph.name, graph.read_bytes())
    return report


def _write_study(page: Page, run: Run, record: dict[str, Any], graphs: bool) -> Path:
    lineup = Lineup([run.path])
    _add_opening(page, run, record, f"{counted(len(lineup.methods), 'variant')} on {counted(len(lineup.tasks), 'env')}")
    add_comparison(page, lineup, run.path)
    names = {
        k: f"{cell['variant']} on {cell['env']}" for cell in record["cells"] for k in (cell["trial"], *cell["tuning"])
    }
    add_errors(page, [{"run": names.get(error.get("trial"))} | error for error in run.errors])
    report = _finish(page, run, record)
    if graphs:
        write_graphs(run.path / "graph", page.drawn, for_paper=True)
    return report


def _add_opening(page: Page, run: Run, record: dict[str, Any], subject: str) -> None:
    tags = get(run.spec, "meta.tags") or []
    page.text(
        " · ".join(filter(None, [subject, record.get("mode"), run.status, record.get("created"), *map(str, tags)]))
    )
    if notes := get(run.spec, "meta.notes"):
        page.text(str(notes))
    if run.status in STATUS_WARNINGS:
        page.warning(STATUS_WARNINGS[run.status])


def _finish(page: Page, run: Run, record: dict[str, Any]) -> Path:
    page.heading("Provenance")
    page.folded_json("Spec", masked(run.spec))
    page.folded_json(
        "Seeds, versions and commit",
        {key: record.get(key) for key in ("seeds", "versions", "git_commit", "code", "code_changes") if key in record},
    )
    return page.write(run.path / "report.html")


def _write_trial_graphs(tasks: dict[str, list[TrialResult]], trials: list[TrialResult]) -> None:
    places = sorted((place, trial.number) for rivals in tasks.values() for place, trial in enumerate(rivals))
    leaders = {number for _, number in places[:GRAPHED_TRIALS]}
    for trial in trials:
        if trial.number in leaders or trial.retrain_of in leaders:
            write_graphs(trial.path / "graph", [returns_chart(trial)])
        else:  # one drawn while this trial led would be out of date
            (trial.path / "graph" / "returns.png").unlink(missing_ok=True)


def _estimate_tile(name: str, estimate: Estimate) -> tuple[str, str, str]:
    return name, number(estimate.value), f"95% interval {interval(estimate)}"


def _add_trial_headline(page: Page, trial: TrialResult) -> None:
    page.tiles(
        _estimate_tile("Score" if trial.evaluated else "Score (training return)", trial.score),
        _estimate_tile("Interquartile mean", trial.iqm),
        ("Sessions", session_count(trial), trial.outcome),
        (frames_axis([trial]).label, f"{trial.frames:,}", "a session"),
        ("Wall time", duration(trial.wall_t), f"on {trial.record['device']}" if trial.record.get("device") else ""),
    )


def _add_trial(page: Page, trial: TrialResult) -> None:
    page.heading("Returns")
    page.charts(returns_chart(trial))
    if own := own_scores(trial):
        page.heading("Other measures")
        page.table([{"Column": name, "At the end": estimate} for name, estimate in own.items()])
        page.charts(own_metrics_chart(trial))
    page.heading("Losses and schedules")
    page.charts(losses_chart(trial))
    page.heading("Sessions")
    page.table(
        [
            {
                "Session": session.number,
                "Seed": "" if session.seed is None else str(session.seed),
                "Status": status_cell(session.status),
                "Frames": session.frames,
                "Episodes": session.train["episodes"].max(initial=0),
                "Last evaluation": session.eval["return"][-1] if len(session.eval["return"]) else math.nan,
                "Closing training return": closing_return(session.train),
            }
            for session in trial.sessions
        ]
    )
    page.heading("Metrics")
    baseline = "is unknown, and taken as 0" if trial.random_return is None else f"is {number(trial.random_return)}"
    page.text(f"From the training returns. A random policy's return {baseline}.")
    page.table([{"Metric": name, "Value": trial.metrics[name], "Meaning": text} for name, text in METRICS.items()])


def _add_search_headline(page: Page, ordered: list[TrialResult]) -> None:
    outcomes = ", ".join(f"{count} {name}" for name, count in Counter(trial.outcome for trial in ordered).items())
    count = ("Trials", str(len(ordered)), outcomes)
    if not ordered or not ordered[0].scored:
        page.tiles(count)
        page.warning("No trial has a score that counts, so there is no winner.")
        return
    best = ordered[0]
    name = "Score in the run-off" if is_flattered(ordered) else "Score on fresh seeds"
    fresh = [_estimate_tile(name, best.retraining.score)] if best.retraining else []
    winner = ("Best trial", str(best.number), f"{best.outcome}, {counted(len(best.sessions), 'session')}")
    page.tiles(winner, *fresh, _estimate_tile("Score in the search", best.score), count)
    if is_flattered(ordered):
        page.warning(FLATTERED)


def _add_tasks_headline(page: Page, tasks: dict[str, list[TrialResult]], trials: list[TrialResult]) -> None:
    page.warning(no_single_winner(trials) or "No trial has a score that counts, so there is no winner.")
    rows: list[Row] = []
    for task, (best, *others) in tasks.items():
        row: Row = {"Task": task, "Trials": 1 + len(others), "Best trial": str(best.number) if best.scored else "none"}
        if best.scored:
            row["Score in the search"] = best.score
            row["Score on fresh seeds"] = best.retraining.score if best.retraining else ""
        rows.append(row)
    page.table(rows)
    if any(ordered[0].scored and is_flattered(ordered) for ordered in tasks.values()):
        page.warning(FLATTERED)


def _add_search(page: Page, tasks: dict[str, list[TrialResult]], trials: list[TrialResult]) -> None:
    page.heading("Ranking" + (" within each task" if len(tasks) > 1 else ""))
    page.text(
        "The leaders come first, by their run-off on fresh seeds, then the other finished trials, then those cut "
        "short. Brackets hold 95% intervals. Click a heading to sort."
    )
    retrainings: dict[str, dict[int, TrialResult]] = {}
    contested = any(sum(trial.retrained for trial in ordered) > 1 for ordered in tasks.values())
    for trial in sorted(trials, key=lambda trial: not trial.is_final):
        if trial.retrain_of is not None:
            heading = "Run-off" if contested and not trial.is_final else "Fresh seeds"
            retrainings.setdefault(heading, {})[trial.retrain_of] = trial
    page.table(
        [
            {"Task": task, **row} if len(tasks) > 1 else row
            for task, ordered in tasks.items()
            for row in _ranking_rows(ordered, retrainings)
        ]
    )
    if len(tasks) < 2:
        _add_task(page, next(iter(tasks.values()), []))
        return
    page.heading("Raw scores of all tasks")
    page.text("A higher point may only have had an easier task.")
    page.charts(search_charts.values_chart([trial for rivals in tasks.values() for trial in rivals], ranked=False))
    if len(tasks) > CHARTED_TASKS:
        page.text(f"Charts follow for the {CHARTED_TASKS} tasks with the most trials.")
    for index, task in enumerate(sorted(tasks, key=lambda task: -len(tasks[task]))[:CHARTED_TASKS], start=1):
        page.heading(f"Task {index}: {task}")
        _add_task(page, tasks[task], task, f"_task{index}")


def _add_task(page: Page, ordered: list[TrialResult], task: str = "", suffix: str = "") -> None:
    """The charts of the trials that competed. `task` and `suffix` tell them from those of other tasks."""

    def add(heading: str, *charts: Chart, rows: Sequence[Row] = ()) -> None:
        page.heading(heading, level=3 if task else 2)
        if rows:
            page.table(rows)
        page.charts(*(replace(chart, name=chart.name + suffix, subject=brief(task, 80)) for chart in charts))

    add("Learning curves", search_charts.curves_chart(ordered))
    contenders = [trial for trial in ordered if trial.scored]
    if not contenders or (task and len(ordered) == 1):
        return
    if (
        get(contenders[0].spec, "meta.search_scheduler.name") == "pbt"
    ):  # no trial has one value to set its score against
        rows: list[Row] = [
            {"From frame": step["frame"]}
            | {brief(path, 60): spec_cell(step["values"][path]) for path in contenders[0].searched}
            for step in lineage.winning_schedule(contenders[0])
        ]
        add("Lineage and scores", lineage.lineage_chart(ordered), search_charts.leaders_chart(ordered))
        add("Winning schedule", lineage.schedule_chart(ordered), rows=rows)
    else:
        charts = (
            search_charts.leaders_chart,
            search_charts.importance_chart,
            search_charts.values_chart,
            search_charts.parallel_chart,
        )
        add("Scores and searched values", *(chart(ordered) for chart in charts))
    _add_head_to_head(page, contenders[: search_charts.HIGHLIGHTED], level=3 if task else 2)
    best = contenders[0].retraining or contenders[0]
    add(
        f"Best trial: {contenders[0].number}" + (", on fresh seeds" if best is not contenders[0] else ""),
        returns_chart(best, "best_returns"),
        own_metrics_chart(best, "best_info"),
        losses_chart(best, "best_losses"),
        rows=[{"Searched": brief(path, 80), "Value": spec_cell(v)} for path, v in contenders[0].searched.items()],
    )


def _add_head_to_head(page: Page, leaders: list[TrialResult], level: int) -> None:
    """Fresh scores are never set against those from the search, which were picked for being high."""
    fresh = {trial.number: trial.runoff for trial in leaders if trial.runoff}
    compared = fresh if len(fresh) > 1 else {trial.number: trial for trial in leaders}
    if len(compared) > 1:
        page.heading("Head to head" + (", on fresh seeds" if compared is fresh else ""), level)
        page.text(PAIRWISE_CAPTION)
        add_pairwise(page, {f"Trial {number}": {"": trial.merits} for number, trial in compared.items()})


def _ranking_rows(ordered: list[TrialResult], retrainings: dict[str, dict[int, TrialResult]]) -> list[Row]:
    names, colours = short_paths(searched_paths(ordered)), search_charts.highlights(ordered)
    rows = []
    for place, trial in enumerate(ordered, start=1):
        row: Row = {
            "Rank": place if trial.scored else "",
            "Trial": TableCell(str(trial.number), trial.number, swatch=colours.get(trial.number, "")),
            "Status": status_cell(trial.outcome),
        }
        for heading, again in retrainings.items():
            own = again.get(trial.number)
            row[heading] = own.score if own and own.finished and own.scored else status_cell(own.outcome) if own else ""
        row["Score"] = trial.score
        row |= {names[path]: spec_cell(value) for path, value in trial.searched.items()}
        row |= own_scores(trial)
        row |= {
            "IQM": trial.iqm,
            "Sessions": TableCell(session_count(trial), len(trial.sessions)),
            "Frames": trial.frames,
        }
        rows.append(row | {name.capitalize(): trial.metrics[name] for name in ("strength", "stability", "consistency")})
    return rows
