"""The report of one run: summary.csv, report.html and the PNG graphs."""

import math
from collections import Counter
from os import PathLike
from pathlib import Path

from pydash import get

from lab.analysis import search_charts
from lab.analysis.draw_png import write_graphs
from lab.analysis.files import read_record
from lab.analysis.metrics import METRICS, closing_return
from lab.analysis.page import Cell, Page, Row, spec_cell
from lab.analysis.ranking import standings
from lab.analysis.run import load_run
from lab.analysis.sections import PAIRWISE_CAPTION, add_errors, add_pairwise, seed_warning, status_cell
from lab.analysis.statistics import Estimate
from lab.analysis.summary import write_summary
from lab.analysis.trial import Trial, read_trials, searched_paths
from lab.analysis.trial_charts import losses_chart, returns_chart
from lab.analysis.wording import brief, counted, duration, interval, number, session_count, short_paths
from lab.storage import write_atomic

GRAPHED_TRIALS = 20
STATUS_WARNINGS = {
    "running": "This run had not ended when the report was written. Scores are the latest so far.",
    "interrupted": "This run was interrupted, and can be resumed. Scores are the latest so far.",
    "failed": "This run failed, wholly or in part. Scores leave failed sessions out.",
}


def write_report(run_path: str | PathLike[str]) -> Path:
    """Write the summary, the report and the graphs of a run, finished or not. Returns the report's path."""
    run = load_run(run_path)
    record = read_record(run.path / "run.json")
    trials = read_trials(run.path)
    write_summary(run.path / "summary.csv", trials)

    page = Page(str(run.spec.get("name", run.path.name)))
    subject = f"{get(run.spec, 'agent.algorithm.name')} on {get(run.spec, 'env.name')}"
    page.text(" · ".join(filter(None, [subject, record.get("mode"), run.status, record.get("created")])))
    if run.status in STATUS_WARNINGS:
        page.warning(STATUS_WARNINGS[run.status])
    is_search = record.get("mode") == "search" or len(trials) > 1
    ordered = standings(trials) if is_search else trials or [Trial(run.path, 0)]
    if is_search:
        _add_search_headline(page, ordered)
    else:
        _add_trial_headline(page, ordered[0])
    if warning := seed_warning([trial for trial in ordered if trial.scored] or ordered):
        page.warning(warning)
    add_errors(page, [*run.errors, *(error for trial in trials for error in trial.record.get("errors", []))])
    if is_search:
        _add_search(page, ordered, trials)
    else:
        _add_trial(page, ordered[0])
    page.heading("Provenance")
    page.folded_json("Spec", run.spec)
    page.folded_json(
        "Seeds, versions and commit", {key: record.get(key) for key in ("seeds", "versions", "git_commit")}
    )
    report = page.write(run.path / "report.html")

    graphs = write_graphs(run.path / "graph", page.drawn)
    if is_search:
        _write_trial_graphs(ordered, trials)
    elif trials:
        for graph in graphs:
            write_atomic(trials[0].path / "graph" / graph.name, graph.read_bytes())
    return report


def _write_trial_graphs(ordered: list[Trial], trials: list[Trial]) -> None:
    leaders = {trial.number for trial in ordered[:GRAPHED_TRIALS]}
    for trial in trials:
        if trial.number in leaders or trial.retrain_of in leaders:
            write_graphs(trial.path / "graph", [returns_chart(trial)])
        else:  # one drawn while this trial led would be out of date
            (trial.path / "graph" / "returns.png").unlink(missing_ok=True)


def _estimate_tile(name: str, estimate: Estimate) -> tuple[str, str, str]:
    return name, number(estimate.value), f"95% interval {interval(estimate)}"


def _add_trial_headline(page: Page, trial: Trial) -> None:
    page.tiles(
        _estimate_tile("Score" if trial.evaluated else "Score (training return)", trial.score),
        _estimate_tile("Interquartile mean", trial.iqm),
        ("Sessions", session_count(trial), trial.outcome),
        ("Frames", f"{trial.frames:,}", "a session"),
        ("Wall time", duration(trial.wall_t), f"on {trial.record['device']}" if trial.record.get("device") else ""),
    )


def _add_trial(page: Page, trial: Trial) -> None:
    page.heading("Returns")
    page.charts(returns_chart(trial))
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


def _add_search_headline(page: Page, ordered: list[Trial]) -> None:
    outcomes = ", ".join(f"{count} {name}" for name, count in Counter(trial.outcome for trial in ordered).items())
    count = ("Trials", str(len(ordered)), outcomes)
    if not ordered or not ordered[0].scored:
        page.tiles(count)
        page.warning("No trial has a score that counts, so there is no winner.")
        return
    best = ordered[0]
    fresh = [_estimate_tile("Score on fresh seeds", best.retraining.score)] if best.retraining else []
    winner = ("Best trial", str(best.number), f"{best.outcome}, {counted(len(best.sessions), 'session')}")
    page.tiles(winner, *fresh, _estimate_tile("Score in the search", best.score), count)
    if not fresh and len(ordered) > 1:
        page.warning("The best trial has not been trained again on fresh seeds, so its score is likely too high.")


def _add_search(page: Page, ordered: list[Trial], trials: list[Trial]) -> None:
    page.heading("Ranking")
    page.text(
        "Trials trained again on fresh seeds come first, by that score, then the other finished ones, then those cut "
        "short. Brackets hold 95% intervals. Click a heading to sort."
    )
    page.table(_ranking_rows(ordered, trials))
    page.heading("Learning curves")
    page.charts(search_charts.curves_chart(ordered))
    contenders = [trial for trial in ordered if trial.scored]
    if not contenders:
        return
    page.heading("Scores and searched values")
    page.charts(
        search_charts.leaders_chart(ordered),
        search_charts.importance_chart(ordered),
        search_charts.values_chart(ordered),
        search_charts.parallel_chart(ordered),
    )
    _add_head_to_head(page, contenders[: search_charts.HIGHLIGHTED])
    best = contenders[0].retraining or contenders[0]
    page.heading(f"Best trial: {contenders[0].number}" + (", on fresh seeds" if best is not contenders[0] else ""))
    page.table(
        [{"Searched": brief(path, 80), "Value": spec_cell(value)} for path, value in contenders[0].searched.items()]
    )
    page.charts(returns_chart(best, "best_returns"), losses_chart(best, "best_losses"))


def _add_head_to_head(page: Page, leaders: list[Trial]) -> None:
    """Fresh scores are never set against those from the search, which were picked for being high."""
    fresh = {trial.number: trial.retraining for trial in leaders if trial.retraining}
    compared = fresh if len(fresh) > 1 else {trial.number: trial for trial in leaders}
    if len(compared) > 1:
        page.heading("Head to head" + (", on fresh seeds" if compared is fresh else ""))
        page.text(PAIRWISE_CAPTION)
        add_pairwise(page, {f"Trial {number}": {"": trial.scores} for number, trial in compared.items()})


def _ranking_rows(ordered: list[Trial], trials: list[Trial]) -> list[Row]:
    names, colours = short_paths(searched_paths(ordered)), search_charts.highlights(ordered)
    retrainings = {trial.retrain_of: trial for trial in trials if trial.retrain_of is not None}
    rows = []
    for place, trial in enumerate(ordered, start=1):
        row: Row = {
            "Rank": place if trial.scored else "",
            "Trial": Cell(str(trial.number), trial.number, swatch=colours.get(trial.number, "")),
            "Status": status_cell(trial.outcome),
        }
        if trial.retraining:
            row["Fresh seeds"] = trial.retraining.score
        elif retrainings:
            row["Fresh seeds"] = status_cell(retrainings[trial.number].outcome) if trial.number in retrainings else ""
        row["Score"] = trial.score
        row |= {names[path]: spec_cell(value) for path, value in trial.searched.items()}
        row |= {"IQM": trial.iqm, "Sessions": Cell(session_count(trial), len(trial.sessions)), "Frames": trial.frames}
        rows.append(row | {name.capitalize(): trial.metrics[name] for name in ("strength", "stability", "consistency")})
    return rows
