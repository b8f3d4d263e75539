"""One report over several runs, or over a study's cells."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lab.report import comparison_charts as charts
from lab.report import paper_tables
from lab.report.graphs import write_graphs
from lab.report.grid import AGGREGATE_TITLES, Grid
from lab.report.methods import Method
from lab.report.page import Page, Row, TableCell, Tone, spec_cell
from lab.report.sections import PAIRWISE_CAPTION, add_errors, add_pairwise, seed_warning, status_cell
from lab.results import sensitivity
from lab.results.code import changed_files
from lab.results.contrasts import POWER
from lab.results.curves import trial_curve
from lab.results.labels import by_prominence
from lab.results.lineup import Lineup, shared_budget
from lab.results.settings import differing
from lab.results.summary import RESULT_TYPES, columns_with_own, own_scores, results, write_csv
from lab.results.tasks import scoring_notes
from lab.results.wording import brief, counted, duration, listed, session_count, short_paths

MARK_TONES: dict[str, Tone] = {"best": "best", "tied": "good"}
MOST_SEEDS = 1000
SUMMARY_COLUMNS = (
    *("run", "path", "env", "trial", "status"),
    *(name for name in RESULT_TYPES if not name.startswith("retrain_score")),
    *("task", "scored_by", "variant", "runs"),
)


def write_comparison(lineup: Lineup, folder: Path, graphs: bool = True) -> Path:
    """Write the report, the tables and the graphs into an existing folder. Returns the report's path."""
    page = Page(f"Comparison of {counted(len(lineup.sources), 'run')}")
    page.text(" · ".join(lineup.tasks))
    add_comparison(page, lineup, folder)
    add_errors(page, [{"run": entrant.label} | error for entrant in lineup.entrants for error in entrant.run.errors])
    write_csv(folder / "summary.csv", columns_with_own(SUMMARY_COLUMNS, rows := summary_rows(lineup)), rows)
    if graphs:
        write_graphs(folder / "graph", page.drawn, for_paper=True)
    return page.write(folder / "report.html")


def add_comparison(page: Page, lineup: Lineup, folder: Path) -> None:
    """Also writes its tables into `folder`."""
    grid = Grid(lineup)
    paper_tables.write_tables(grid, folder)
    for concern, names in lineup.concerns:
        page.warning(f"{concern}: {', '.join(names)}.")
    if warning := seed_warning([trial for method in lineup.methods for trial in method.trials.values()]):
        page.warning(warning)
    for task, entrants in lineup.tasks.items():
        for note in scoring_notes(entrants[0].trial):
            page.text(f"{task}: {note}")
    _add_table(page, grid)
    page.heading("Learning curves")
    page.charts(charts.curves_chart(grid, "eval", "evaluation"), charts.curves_chart(grid, "train", "returns"))
    page.charts(*charts.own_metric_charts(grid))
    _add_aggregate(page, grid)
    _add_sensitivity(page, grid, folder)
    page.heading("Each env")
    page.charts(charts.scores_chart(grid), charts.curves_chart(grid, "train", "wall_time", against_time=True))
    page.text(f"Brackets hold 95% intervals. Click a heading to sort. {PAIRWISE_CAPTION * (len(grid.methods) > 1)}")
    for task in grid.tasks:
        rivals = [method for method in grid.methods if task in method.trials]
        page.heading(task, level=3)
        page.table(_score_rows(rivals, task, shared_budget(lineup.tasks[task])))
        if len(rivals) > 1:
            add_pairwise(page, {method.label: {task: method.trials[task].merits} for method in rivals})
    _add_differences(page, grid)


def summary_rows(lineup: Lineup) -> list[dict[str, Any]]:
    """One for each variant on each task, in the order of the runs."""
    rows, places = {}, {entrant: place for place, entrant in enumerate(lineup.entrants)}
    for method in lineup.methods:
        for task, trial in method.trials.items():
            first, *others = (run for run in method.runs if run.task == task)
            label = method.label if others or len(lineup.tasks) == 1 else first.label
            row = {"run": label, "path": str(first.run.path), "env": first.env, "trial": trial.number}
            row |= {"status": trial.status, **results(trial), "task": task, "scored_by": trial.scored_by}
            row |= {"variant": method.label, "runs": 1 + len(others)}
            rows[places[first]] = row
    return [rows[place] for place in sorted(rows)]


def _name(method: Method) -> TableCell:
    return TableCell(
        method.label, swatch=method.colour, tooltip="\n".join(dict.fromkeys(str(run.run.path) for run in method.runs))
    )


def _add_table(page: Page, grid: Grid) -> None:
    page.heading("Scores")
    rows: list[Row] = [{"Variant ": _name(method)} for method in grid.methods]
    for heading, entries in paper_tables.columns(grid):
        for row, entry in zip(rows, entries, strict=True):
            value = float(entry.value) if entry.value[-1].isdigit() else math.nan
            row[heading] = TableCell(entry.text, value, MARK_TONES.get(entry.mark, ""))
    page.table(rows)
    page.text(paper_tables.caption(grid, "Bold", "Shaded") + " table.csv, table.md and table.tex hold this table.")
    unclear: list[Row] = [
        {
            "Env": task,
            "Unclear": _name(method),
            "Against": next(best.label for best in grid.methods if grid.figures[best, task].contrast.mark == "best"),
            "Corrected p": figure.contrast.p,
            "Seeds so far": figure.seeds,
            "More seeds": _seeds_cell(figure.contrast.more_seeds),
        }
        for (method, task), figure in grid.figures.items()
        if figure.contrast.mark == "tied"
    ]
    if unclear:
        page.heading("What would settle the unclear differences", level=3)
        page.table(unclear)
        page.text(
            f"More seeds for each of the two, to have an {POWER:.0%} chance of showing a difference as large as the "
            "one seen. It is rough, since few seeds show that difference poorly. Choose the number once: adding seeds "
            "until a test passes makes it pass by chance. To add them: resume -s meta.max_session=N."
        )


def _seeds_cell(count: float) -> TableCell:
    if math.isnan(count):
        return TableCell("unknown from one seed")
    return TableCell(f"over {MOST_SEEDS:,}" if count > MOST_SEEDS else f"about {float(f'{count:.2g}'):.0f}", count)


def _add_aggregate(page: Page, grid: Grid) -> None:
    page.heading("Across envs" if len(grid.tasks) > 1 else "Normalised scores")
    scored = [method for method in grid.methods if grid.normalised[method]]
    if lacking := [method.label for method in grid.methods if method not in scored]:
        page.warning(f"These variants lack a score on some task, so they have no aggregate: {listed(lacking, 10)}.")
    if not scored:
        return
    rows: list[Row] = [
        {
            "Variant": _name(method),
            **{AGGREGATE_TITLES[name]: estimate for name, estimate in grid.aggregates[method].items()},
            "Envs": len(grid.normalised[method]),
            "Seeds": sum(map(len, grid.normalised[method].values())),
        }
        for method in scored
    ]
    page.table(rows)
    page.charts(
        *(
            chart(grid)
            for chart in (
                charts.aggregate_chart,
                charts.aggregate_curves_chart,
                charts.profiles_chart,
                charts.improvement_chart,
            )
        )
    )
    if len(scored) > 1 and len(grid.tasks) > 1:
        page.heading("Head to head, averaged over the envs", level=3)
        add_pairwise(page, {method.label: grid.normalised[method] for method in scored})
    page.heading("Normalisation", level=3)
    page.table(
        [{"Env": task, "0 is": s.zero, "1 is": s.one, "Source": s.source} for task, s in grid.lineup.scales.items()]
    )


def _add_sensitivity(page: Page, grid: Grid, folder: Path) -> None:
    if not (rows := sensitivity.sensitivity_rows(grid)):
        return
    write_csv(folder / "sensitivity.csv", sensitivity.COLUMNS, rows)
    page.heading("Sensitivity to hyperparameters")
    page.text("Sensitivity is how far the median trial falls short of the best, in normalised score. Noise adds to it.")
    page.table(
        [{"Tuned variant": name, "Mean sensitivity": mean} for name, mean in sensitivity.mean_sensitivity(rows).items()]
    )
    page.charts(sensitivity.sensitivity_chart(grid))
    names = short_paths(list(dict.fromkeys(path for row in rows for path in row["chosen"])))
    for row in rows:
        row["most_important"] = names.get(row["most_important"], row["most_important"])
        row["chosen"] = ", ".join(f"{names[path]}={brief(value)}" for path, value in row["chosen"].items())
    page.table([{key.replace("_", " ").capitalize(): value for key, value in row.items()} for row in rows])


def _score_rows(rivals: list[Method], task: str, budget: int | None) -> list[Row]:
    rows = []
    for method in sorted(rivals, key=lambda method: np.nan_to_num(-method.trials[task].merit, nan=math.inf)):
        trial, runs = method.trials[task], [run for run in method.runs if run.task == task]
        row: Row = {
            "Run": _name(method),
            "Status": status_cell(trial.outcome),
            "Score": trial.score,
            "IQM": trial.iqm,
            "Sessions": TableCell(session_count(trial), len(trial.sessions)),
            "Frames": trial.frames,
            "Wall time": TableCell(duration(trial.wall_t), trial.wall_t),
        }
        row |= own_scores(trial)
        if budget:
            curve = trial_curve(trial, "train", band=False)
            reached = float(np.interp(budget, curve.frames, curve.mean, math.nan)) if len(curve.frames) else math.nan
            row[f"Training return at {budget:,}"] = reached
        if trial.retrain_of is not None and runs[0].rivals:
            row["From"] = f"trial {trial.retrain_of} of {len(runs[0].rivals)}, on fresh seeds"
        elif len(runs) > 1 or len(runs[0].rivals) > 1:
            row["From"] = (
                counted(len(runs), "run") if len(runs) > 1 else f"trial {trial.number} of {len(runs[0].rivals)}"
            )
        rows.append(row | ({"Trial": str(trial.number)} if runs[0].variant else {}))
    return rows


def _add_differences(page: Page, grid: Grid) -> None:
    page.heading("Spec keys and code that differ")
    tables: dict[str, tuple[list[Row], list[str]]] = {}
    for task in grid.tasks:
        runs = {method.label: run for method in grid.methods for run in method.runs if run.task == task}
        settings = [run.settings for run in runs.values()]
        rows: list[Row] = [
            {
                "": path,
                **{label: spec_cell(run.settings[path]) if path in run.settings else "" for label, run in runs.items()},
            }
            for path in by_prominence(settings, sorted(differing(settings)))
        ]
        for name in changed_files([run.code for run in runs.values()]):
            rows.append(
                {"": f"code of {name}", **{label: run.code.files.get(name, "")[:6] for label, run in runs.items()}}
            )
        tables.setdefault(repr(rows), (rows, []))[1].append(task)
    for rows, tasks in tables.values():
        page.heading(", ".join(tasks), level=3)
        if rows:
            page.table(rows)
        else:
            page.text("None: the specs and the code are the same.")
