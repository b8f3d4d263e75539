"""One report over several runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from lab.analysis.chart import Axis, Chart, Line, Panel, row_axis, row_height
from lab.analysis.curves import Log, seconds_at, trial_curve
from lab.analysis.draw_png import write_graphs
from lab.analysis.entrants import Entrant, by_env, differing_paths, enter, methods, normalised_scores
from lab.analysis.page import Cell, Page, Row, spec_cell
from lab.analysis.run import load_run
from lab.analysis.sections import PAIRWISE_CAPTION, ScoresByTask, add_errors, add_pairwise, seed_warning, status_cell
from lab.analysis.statistics import aggregate_iqm, aggregate_mean
from lab.analysis.summary import RESULT_TYPES, results, write_csv
from lab.analysis.trial_charts import BAND_CAPTION, FRAMES, mean_line, random_line, score_marks
from lab.analysis.wording import brief, counted, duration, session_count, time_unit

AGGREGATES = {"Interquartile mean": aggregate_iqm, "Mean": aggregate_mean}


def write_comparison(run_paths: Sequence[str | PathLike[str]], out_dir: str | PathLike[str]) -> Path:
    """Write report.html, summary.csv and graph/*.png into an existing folder. Returns the report's path."""
    entrants = enter([load_run(path) for path in run_paths])
    envs, folder = by_env(entrants), Path(out_dir)

    page = Page(f"Comparison of {counted(len(entrants), 'run')}")
    page.text(" · ".join(envs))
    for warning in _warnings(entrants):
        page.warning(warning)
    page.heading("Scores")
    page.text("Brackets hold 95% intervals over sessions. Click a heading to sort.")
    for env, rivals in envs.items():
        page.heading(env, level=3)
        page.table(_score_rows(rivals))
    page.heading("Learning curves")
    page.charts(
        _curves_chart(entrants, "train", "returns"),
        _curves_chart(entrants, "eval", "evaluation"),
        _curves_chart(entrants, "train", "wall_time", against_time=True),
        _scores_chart(entrants),
    )
    _add_head_to_head(page, envs)
    if len(envs) > 1:
        _add_aggregate(page, entrants)
    _add_differences(page, entrants)
    add_errors(page, [{"run": entrant.label} | error for entrant in entrants for error in entrant.run.errors])

    _write_summary(folder / "summary.csv", entrants)
    write_graphs(folder / "graph", page.drawn)
    return page.write(folder / "report.html")


def _write_summary(path: Path, entrants: Sequence[Entrant]) -> None:
    rows = [
        {"run": e.label, "path": str(e.run.path), "env": e.env, "trial": e.trial.number, "status": e.trial.status}
        | results(e.trial)
        for e in entrants
    ]
    columns = [name for name in RESULT_TYPES if not name.startswith("retrain_score")]
    write_csv(path, ["run", "path", "env", "trial", "status", *columns], rows)


def _warnings(entrants: Sequence[Entrant]) -> list[str]:
    concerns = {
        "Did not finish, so the score is the latest there is, without failed sessions": [
            e.label for e in entrants if not e.trial.finished or e.run.status in ("running", "interrupted")
        ],
        "The best of a search and not trained again on fresh seeds, so the score is likely too high": [
            e.label for e in entrants if e.picked_from > 1 and e.trial.retrain_of is None and e.has_score
        ],
        "Scored by training return, for lack of a greedy evaluation": [
            e.label for e in entrants if e.has_score and not e.trial.evaluated
        ],
        "Envs whose runs differ in length, so that their table adds the return at a frame that all reached": [
            env for env, rivals in by_env(entrants).items() if _shared_budget(rivals)
        ],
    }
    warnings = [f"{concern}: {', '.join(names)}." for concern, names in concerns.items() if names]
    return warnings + list(filter(None, [seed_warning([entrant.trial for entrant in entrants])]))


def _shared_budget(rivals: Sequence[Entrant]) -> int | None:
    """The frames that all runs reached, if some went on for noticeably longer."""
    frames = [entrant.trial.frames for entrant in rivals if entrant.trial.frames]
    return min(frames) if frames and min(frames) < 0.95 * max(frames) else None


def _score_rows(rivals: Sequence[Entrant]) -> list[Row]:
    budget = _shared_budget(rivals)
    rows = []
    for entrant in sorted(rivals, key=lambda e: -e.trial.score.value if e.has_score else math.inf):
        trial = entrant.trial
        row: Row = {
            "Run": Cell(entrant.label, swatch=entrant.colour, tooltip=str(entrant.run.path)),
            "Status": status_cell(trial.outcome),
            "Score": trial.score,
            "IQM": trial.iqm,
            "Sessions": Cell(session_count(trial), len(trial.sessions)),
            "Frames": trial.frames,
            "Wall time": Cell(duration(trial.wall_t), trial.wall_t),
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
    y = Axis("Training return" if log == "train" else "Evaluation return")
    panels = []
    for env, rivals in by_env(entrants).items():
        unit, size = time_unit(max(entrant.trial.wall_t for entrant in rivals))
        lines: list[Line] = []
        for entrant in reversed(rivals):
            for line in mean_line(entrant.trial, log, entrant.colour, entrant.label):
                lines.append(
                    replace(line, x=seconds_at(entrant.trial, np.asarray(line.x)) / size) if against_time else line
                )
        if lines:
            x = Axis(f"Wall time ({unit})") if against_time else FRAMES
            panels.append(Panel(brief(env), x, y, [*random_line([entrant.trial for entrant in rivals], lines), *lines]))
    caption = "Wall time depends on the machine and on what else it ran." if against_time else BAND_CAPTION
    return Chart(name, caption, panels, columns=3 if len(panels) in (3, 5, 6) or len(panels) > 8 else 2)


def _scores_chart(entrants: Sequence[Entrant]) -> Chart:
    envs = by_env([entrant for entrant in entrants if entrant.has_score])
    panels = []
    for env, rivals in envs.items():
        marks = [m for row, e in enumerate(rivals) for m in score_marks(e.trial.score, e.trial.scores, row, e.colour)]
        panels.append(Panel(brief(env), Axis("Score"), row_axis([entrant.label for entrant in rivals]), marks))
    height = row_height(max(map(len, envs.values()), default=0))
    return Chart("scores", "Mean score with its 95% interval. Faint dots are sessions.", panels, height=height)


def _add_head_to_head(page: Page, envs: Mapping[str, Sequence[Entrant]]) -> None:
    contested = {env: rivals for env, rivals in envs.items() if len(rivals) > 1}
    if contested:
        page.heading("Head to head")
        page.text(PAIRWISE_CAPTION)
    for env, rivals in contested.items():
        page.heading(env, level=3)
        add_pairwise(page, {entrant.label: {env: entrant.trial.scores} for entrant in rivals})


def _add_aggregate(page: Page, entrants: Sequence[Entrant]) -> None:
    scores = normalised_scores(entrants)
    if not scores:
        return
    members = methods([entrant for entrant in entrants if entrant.has_score])
    page.heading("Across environments")
    page.text(
        "Scores are normalised so that 0 is a random policy and 1 is the best session on that env in this comparison. "
        "Intervals come from a bootstrap stratified by env."
    )
    if _unlike(scores):
        page.warning("These methods were not all run on the same envs, so their aggregates are not like for like.")
    rows: list[Row] = [
        {
            "Method": method,
            **{name: aggregate(list(strata.values())) for name, aggregate in AGGREGATES.items()},
            "Envs": len(strata),
            "Runs": Cell(", ".join(entrant.label for entrant in members[method]), tone="prose"),
        }
        for method, strata in scores.items()
    ]
    page.table(rows)
    page.charts(_aggregate_chart(scores, [runs[0].colour for runs in members.values()]))
    if len(scores) > 1:
        page.heading("Head to head, averaged over the envs that both were run on", level=3)
        add_pairwise(page, scores)


def _unlike(scores: Mapping[str, ScoresByTask]) -> bool:
    return len({frozenset(strata) for strata in scores.values()}) > 1


def _aggregate_chart(scores: Mapping[str, ScoresByTask], colours: Sequence[str]) -> Chart:
    panels, label = [], "Normalised score" + (" (the methods' envs differ)" if _unlike(scores) else "")
    for title, aggregate in AGGREGATES.items():
        estimates = [aggregate(list(strata.values())) for strata in scores.values()]
        marks = [m for row, estimate in enumerate(estimates) for m in score_marks(estimate, [], row, colours[row])]
        panels.append(Panel(title, Axis(label), row_axis(list(scores)), marks))
    return Chart("aggregate", "Whiskers are 95% intervals.", panels, height=row_height(len(scores)))


def _add_differences(page: Page, entrants: Sequence[Entrant]) -> None:
    page.heading("Spec keys that differ")
    settings = {entrant.label: entrant.settings for entrant in entrants}

    def prominence(path: str) -> tuple[bool, bool, str]:
        """Keys that every run has come first, and among them the names of components."""
        return not all(path in own for own in settings.values()), not path.endswith((".name", ".type")), path

    rows: list[Row] = [
        {"": path, **{label: spec_cell(own[path]) if path in own else "" for label, own in settings.items()}}
        for path in sorted(differing_paths(entrants), key=prominence)
    ]
    if rows:
        page.table(rows)
    else:
        page.text("None: the specs are the same.")
