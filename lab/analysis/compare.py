"""One report over several runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lab.analysis.chart import Axis, Chart, Line, Panel, row_axis, row_height
from lab.analysis.code import changed_files
from lab.analysis.curves import Log, seconds_at, trial_curve
from lab.analysis.draw_png import write_graphs
from lab.analysis.entrants import Entrant, rivals_by_task
from lab.analysis.lineup import Lineup, shared_budget
from lab.analysis.page import Page, Row, TableCell, spec_cell
from lab.analysis.sections import PAIRWISE_CAPTION, ScoresByTask, add_errors, add_pairwise, seed_warning, status_cell
from lab.analysis.settings import differing
from lab.analysis.statistics import aggregate_iqm, aggregate_mean
from lab.analysis.summary import RESULT_TYPES, results, write_csv
from lab.analysis.trial_charts import BAND_CAPTION, FRAMES, mean_line, random_line, return_axis, score_marks
from lab.analysis.wording import brief, counted, duration, session_count, time_unit

AGGREGATES = {"Interquartile mean": aggregate_iqm, "Mean": aggregate_mean}


def write_comparison(lineup: Lineup, folder: Path) -> Path:
    """Write report.html, summary.csv and graph/*.png into an existing folder. Returns the report's path."""
    entrants, tasks = lineup.entrants, lineup.tasks
    page = Page(f"Comparison of {counted(len(lineup.runs), 'run')}")
    page.text(" · ".join(tasks))
    for concern, names in lineup.concerns:
        page.warning(f"{concern}: {', '.join(names)}.")
    if warning := seed_warning([entrant.trial for entrant in entrants]):
        page.warning(warning)
    page.heading("Scores")
    page.text("Brackets hold 95% intervals over sessions. Click a heading to sort.")
    for task, rivals in tasks.items():
        page.heading(task, level=3)
        page.table(_score_rows(rivals))
    page.heading("Learning curves")
    page.charts(
        _curves_chart(entrants, "train", "returns"),
        _curves_chart(entrants, "eval", "evaluation"),
        _curves_chart(entrants, "train", "wall_time", against_time=True),
        _scores_chart(entrants),
    )
    _add_head_to_head(page, tasks)
    if lineup.methods:
        _add_aggregate(page, lineup)
    _add_differences(page, entrants)
    add_errors(page, [{"run": entrant.label} | error for entrant in entrants for error in entrant.run.errors])

    _write_summary(folder / "summary.csv", lineup)
    write_graphs(folder / "graph", page.drawn)
    return page.write(folder / "report.html")


def _write_summary(path: Path, lineup: Lineup) -> None:
    methods = {run: method.label for method in lineup.methods for run in method.runs}
    rows = [
        {"run": e.label, "path": str(e.run.path), "env": e.env, "trial": e.trial.number, "status": e.trial.status}
        | results(e.trial)
        | {"task": e.task, "scored_by": e.trial.scored_by, "method": methods.get(e, "")}
        for e in lineup.entrants
    ]
    columns = [name for name in RESULT_TYPES if not name.startswith("retrain_score")]
    write_csv(path, ["run", "path", "env", "trial", "status", *columns, "task", "scored_by", "method"], rows)


def _score_rows(rivals: Sequence[Entrant]) -> list[Row]:
    budget = shared_budget(rivals)
    rows = []
    for entrant in sorted(rivals, key=lambda e: -e.trial.score.value if e.has_score else math.inf):
        trial = entrant.trial
        row: Row = {
            "Run": TableCell(entrant.label, swatch=entrant.colour, tooltip=str(entrant.run.path)),
            "Status": status_cell(trial.outcome),
            "Score": trial.score,
            "IQM": trial.iqm,
            "Sessions": TableCell(session_count(trial), len(trial.sessions)),
            "Frames": trial.frames,
            "Wall time": TableCell(duration(trial.wall_t), trial.wall_t),
        }
        if budget:
            curve = trial_curve(trial, "train", band=False)
            reached = float(np.interp(budget, curve.frames, curve.mean, math.nan)) if len(curve.frames) else math.nan
            row[f"Training return at {budget:,}"] = reached
        if trial.retrain_of is not None:
            row["From"] = f"trial {trial.retrain_of} of {entrant.picked_from}, on fresh seeds"
        elif entrant.picked_from > 1:
            row["From"] = f"trial {trial.number} of {entrant.picked_from}"
        rows.append(row)
    return rows


def _curves_chart(entrants: Sequence[Entrant], log: Log, name: str, *, against_time: bool = False) -> Chart:
    panels = []
    for task, rivals in rivals_by_task(entrants).items():
        unit, size = time_unit(max(entrant.trial.wall_t for entrant in rivals))
        lines: list[Line] = []
        for entrant in reversed(rivals):
            for line in mean_line(entrant.trial, log, entrant.colour, entrant.label):
                lines.append(
                    replace(line, x=seconds_at(entrant.trial, np.asarray(line.x)) / size) if against_time else line
                )
        if lines:
            x = Axis(f"Wall time ({unit})") if against_time else FRAMES
            y = return_axis([e.trial for e in rivals], "Training return" if log == "train" else "Evaluation return")
            panels.append(
                Panel(brief(task), x, y, [*random_line([entrant.trial for entrant in rivals], lines), *lines])
            )
    caption = "Wall time depends on the machine and on what else it ran." if against_time else BAND_CAPTION
    return Chart(name, caption, panels, columns=3 if len(panels) in (3, 5, 6) or len(panels) > 8 else 2)


def _scores_chart(entrants: Sequence[Entrant]) -> Chart:
    tasks = rivals_by_task([entrant for entrant in entrants if entrant.has_score])
    panels = []
    for task, rivals in tasks.items():
        marks = [m for row, e in enumerate(rivals) for m in score_marks(e.trial.score, e.trial.scores, row, e.colour)]
        x = return_axis([entrant.trial for entrant in rivals], "Score")
        panels.append(Panel(brief(task), x, row_axis([entrant.label for entrant in rivals]), marks))
    height = row_height(max(map(len, tasks.values()), default=0))
    return Chart("scores", "Mean score with its 95% interval. Faint dots are sessions.", panels, height=height)


def _add_head_to_head(page: Page, tasks: Mapping[str, Sequence[Entrant]]) -> None:
    contested = {task: rivals for task, rivals in tasks.items() if len(rivals) > 1}
    if contested:
        page.heading("Head to head")
        page.text(PAIRWISE_CAPTION)
    for task, rivals in contested.items():
        page.heading(task, level=3)
        add_pairwise(page, {entrant.label: {task: entrant.trial.scores} for entrant in rivals})


def _add_aggregate(page: Page, lineup: Lineup) -> None:
    scores = {
        method.label: {task: list(map(lineup.scales[task].normalised, s.values())) for task, s in method.scores.items()}
        for method in lineup.methods
    }
    page.heading("Across tasks")
    page.text("Scores are normalised on each task, with 1 as its best session in this comparison.")
    page.table([{"Task": task, "0 is": s.zero, "From": s.origin, "1 is": s.one} for task, s in lineup.scales.items()])
    if _unlike(scores):
        page.warning("These methods were not all run on the same tasks, so their aggregates are not like for like.")
    rows: list[Row] = [
        {
            "Method": method.label,
            **{name: aggregate(list(scores[method.label].values())) for name, aggregate in AGGREGATES.items()},
            "Tasks": len(method.scores),
            "Seeds": sum(map(len, method.scores.values())),
            "Runs": TableCell(", ".join(entrant.label for entrant in method.runs), tone="prose"),
            "Its runs differ in": TableCell(", ".join(_differences(method.runs)), tone="prose"),
        }
        for method in lineup.methods
    ]
    page.table(rows)
    page.charts(_aggregate_chart(scores, [method.runs[0].colour for method in lineup.methods]))
    if len(scores) > 1:
        page.heading("Head to head, averaged over the tasks that both were run on", level=3)
        add_pairwise(page, scores)


def _differences(entrants: Sequence[Entrant]) -> list[str]:
    return differing([e.settings for e in entrants]) + changed_files([e.code for e in entrants])


def _unlike(scores: Mapping[str, ScoresByTask]) -> bool:
    return len({frozenset(strata) for strata in scores.values()}) > 1


def _aggregate_chart(scores: Mapping[str, ScoresByTask], colours: Sequence[str]) -> Chart:
    panels, label = [], "Normalised score" + (" (the methods' tasks differ)" if _unlike(scores) else "")
    for title, aggregate in AGGREGATES.items():
        estimates = [aggregate(list(strata.values())) for strata in scores.values()]
        marks = [m for row, estimate in enumerate(estimates) for m in score_marks(estimate, [], row, colours[row])]
        panels.append(Panel(title, Axis(label), row_axis(list(scores)), marks))
    return Chart("aggregate", "Whiskers are 95% intervals.", panels, height=row_height(len(scores)))


def _add_differences(page: Page, entrants: Sequence[Entrant]) -> None:
    page.heading("Spec keys and code that differ")
    settings = {entrant.label: entrant.settings for entrant in entrants}

    def prominence(path: str) -> tuple[bool, bool, str]:
        """Keys that every run has come first, and among them the names of components."""
        return not all(path in own for own in settings.values()), not path.endswith((".name", ".type")), path

    rows: list[Row] = [
        {"": path, **{label: spec_cell(own[path]) if path in own else "" for label, own in settings.items()}}
        for path in sorted(differing(list(settings.values())), key=prominence)
    ]
    for name in changed_files([entrant.code for entrant in entrants]):
        rows.append({"": f"code of {name}", **{e.label: e.code.files.get(name, "")[:6] for e in entrants}})
    if rows:
        page.table(rows)
    else:
        page.text("None: the specs and the code are the same.")
