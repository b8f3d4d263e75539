"""The short table of results that ends a run on the console."""

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from lab.report.grid import Grid
from lab.report.paper_tables import caption, columns
from lab.report.run import Run
from lab.results.lineup import Lineup
from lab.results.ranking import FLATTERED, is_flattered, lacking_scores, no_single_winner, standings_by_task
from lab.results.tasks import ENV_RETURN_NOTE, scoring_notes
from lab.results.trial import TrialResult, read_trials, searched_paths
from lab.results.wording import brief, counted, duration, mixed_code, session_count, short_paths, with_interval
from lab.store.records import read_record

MAX_ROWS = 10


def results_table(run: Run) -> RenderableType:
    """The leading trials of each task, and how many sessions and trials failed."""
    if "cells" in read_record(run.path / "run.json"):
        return _study_table(run)
    trials = read_trials(run.path)
    tasks = standings_by_task(trials)
    ordered = [trial for rivals in tasks.values() for trial in rivals]
    places = {trial: place for rivals in tasks.values() for place, trial in enumerate(rivals)}
    shown = sorted(ordered, key=places.__getitem__)[:MAX_ROWS]
    names = short_paths(searched_paths(trials))
    retrained = any(trial.retraining for trial in ordered)
    rows = [
        ({"task": brief(task, 60)} if len(tasks) > 1 else {}) | _row(trial, names, retrained)
        for task, rivals in tasks.items()
        for trial in rivals
        if trial in shown
    ]
    title = Text(brief(run.spec.get("name", run.path.name), 80), style="bold")
    mixed = [Text(mixed_code(run.changed_files), style="yellow")] if run.changed_files else []
    return Group(title, _table(rows), *_footnotes(trials, ordered), *mixed)


def show(table: RenderableType) -> None:
    """In a pipe or a log file, rows are not wrapped."""
    Console(width=None if Console().is_terminal else 1000).print(table)


def comparison_table(lineup: Lineup) -> RenderableType:
    return _table(
        [
            {"run": method.label, "task": task, **_row(method.trials[task], {}, retrained=False)}
            for task in lineup.tasks
            for method in lineup.methods
            if task in method.trials
        ]
    )


def _study_table(run: Run) -> RenderableType:
    """With an env in each row, since a terminal is narrow."""
    grid, marks = Grid(Lineup([run.path])), {"best": "* ", "tied": "~ "}
    rows = [
        {"task": heading}
        | {
            f"{m.label} ": marks.get(entry.mark, "") + entry.text
            for m, entry in zip(grid.methods, entries, strict=True)
        }
        for heading, entries in columns(grid)
    ]
    return Group(
        Text(brief(run.spec["name"], 80), style="bold"), _table(rows), Text(caption(grid, "*", "~"), style="dim")
    )


def _table(rows: list[dict[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in rows[0] if rows else []:
        is_text = heading in ("run", "task", "status", "searched")
        table.add_column(Text(heading), justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))  # a Text is never read as markup
    return table


def _row(trial: TrialResult, names: dict[str, str], retrained: bool) -> dict[str, str]:
    row = {"trial": str(trial.number), "status": trial.outcome, "score [95% interval]": with_interval(trial.score)}
    if retrained:
        row["on fresh seeds"] = with_interval(trial.retraining.score) if trial.retraining else ""
    if names:
        values = (f"{brief(names[path])}={brief(value, 24)}" for path, value in trial.searched.items())
        return row | {"frames": f"{trial.frames:,}", "searched": " ".join(values)}
    return row | {"sessions": session_count(trial), "frames": f"{trial.frames:,}", "time": duration(trial.wall_t)}


def _footnotes(trials: list[TrialResult], ordered: list[TrialResult]) -> list[Text]:
    notes = []
    if len(ordered) > MAX_ROWS:
        notes.append(Text(f"The first {MAX_ROWS} of {len(ordered)} trials; summary.csv has them all.", style="dim"))
    flattered = any(own[0].scored and is_flattered(own) for own in standings_by_task(trials).values())
    caveats = no_single_winner(trials), lacking_scores(trials), FLATTERED * flattered
    notes += [Text(caveat, style="yellow") for caveat in caveats if caveat]
    if any(trial.unwrapped and trial.scored_by == "env_return" for trial in trials):
        notes.append(Text(ENV_RETURN_NOTE, style="yellow"))
    notes += [Text(note, style="dim") for trial in trials[:1] for note in scoring_notes(trial)]
    if failed := sum(trial.failed_sessions for trial in trials):
        total = counted(sum(len(trial.sessions) for trial in trials), "session")
        notes.append(Text(f"{failed} of {total} failed. Scores leave failed sessions out.", style="red"))
    for noun, group in (("trial", ordered), ("re-training", [t for t in trials if t.retrain_of is not None])):
        if len(trials) > 1 and (failed := sum(trial.status == "failed" for trial in group)):
            notes.append(Text(f"{failed} of {counted(len(group), noun)} failed.", style="red"))
    if len(ordered) != 1 and not any(trial.scored for trial in ordered):
        notes.append(Text("No trial has a score that counts, so there is no winner.", style="red"))
    return notes
