"""`lab.compare`, and the page and files that a comparison shares with a study."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from pydash import group_by

from lab.core.errors import SpecError, suggest
from lab.report import comparison_charts as charts
from lab.report import tables
from lab.report.applied import add_behaviour, add_stages
from lab.report.chart import colour
from lab.report.explorer import Explorer, Line
from lab.report.figures import write_graphs
from lab.report.findings import add_findings
from lab.report.labels import checked
from lab.report.latex import latex
from lab.report.page import Page
from lab.report.run import notebook_html
from lab.report.table import ResultTable, Row, TableCell
from lab.report.tables import variant_cell
from lab.results.comparison import MOST_VERDICTS, ComparisonResult, is_comparison
from lab.results.curves import trial_curve
from lab.results.run import seed_warning
from lab.results.scales import References
from lab.results.settings import differing, differing_files
from lab.results.significance import POWER, Significance
from lab.results.tasks import scoring_notes
from lab.results.wording import brief, counted, listed, short_paths
from lab.store.files import new_folder, write_atomic

MOST_SEEDS, MOST_LINES = 1000, 12


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` wrote."""

    path: Path
    """The folder with report.html, the tables and the graphs."""
    summary: pd.DataFrame = field(repr=False)
    """A row for each variant on each env."""
    result: ComparisonResult = field(repr=False)

    def _repr_html_(self) -> str:
        return notebook_html(self.path.name, self.summary, charts.curves_chart(self.result, "train", "returns"))


def compare(
    paths: Iterable[str | PathLike[str]],
    data_dir: str | PathLike[str] = "data",
    *,
    reference_scores: References | None = None,
    labels: Mapping[str, str] | None = None,
    math: bool = False,
) -> Comparison:
    """One report over run folders, or trials in them, in a new folder under `data_dir`."""
    given, references = [paths] if isinstance(paths, str | PathLike) else paths, reference_scores or {}
    folders = [Path(getattr(path, "path", path)).expanduser() for path in given]
    if sum(not is_comparison(folder) for folder in folders) < 2:
        raise SpecError("compare takes two or more run folders, or trials in them: RUN_DIR RUN_DIR/t3... compare")
    if not isinstance(references, dict):
        raise SpecError('meta.reference_scores: should be a block, such as {"MyEnv-v0": [0, 100]}.')
    for name, scores in references.items():
        numbers = isinstance(scores, list | tuple) and all(type(score) in (int, float) for score in scores)
        if not (numbers and len(scores) == 2 and all(np.isfinite(scores))):
            raise SpecError(f"meta.reference_scores.{name}: should be two numbers, [low, high].")
        if scores[0] >= scores[1]:
            raise SpecError(f"meta.reference_scores.{name}: should be [low, high], and {scores[0]} is not the lower.")
    result = ComparisonResult(folders, references, labels=checked(labels, math))
    envs = [*result.tasks, *(name for entry in result.entries for name in (entry.trial.env, entry.study_env))]
    for name in (name for name in references if name not in envs):
        raise SpecError(f"meta.reference_scores.{name}: is no env of these runs. {suggest(name, envs)}")
    return write_comparison(result, new_folder(Path(data_dir).expanduser(), "compare"))


def write_comparison(result: ComparisonResult, folder: Path, graphs: bool = True) -> Comparison:
    """Writes the report, the tables and the graphs into a folder."""
    page = comparison_page(result, folder)
    write_atomic(folder / "summary.csv", (summary := ResultTable(*result.summary_rows())).csv())
    page.write(folder / "report.html")
    write_graphs({folder / "graph": page.filed + page.drawn if graphs else ()}, for_paper=True)
    return Comparison(folder, summary.frame(), result)


def comparison_page(result: ComparisonResult, folder: Path) -> Page:
    page = Page(f"Comparison of {counted(len(result.sources), 'run')}")
    page.section("", " · ".join(result.tasks))
    add_comparison(page, result, folder)
    if errors := [{"run": entry.label} | error for entry in result.entries for error in entry.run.errors]:
        page.section("Errors", tables.errors_table(errors))
    return page


def add_comparison(page: Page, result: ComparisonResult, folder: Path) -> None:
    """Also writes its tables into `folder`."""
    _write_tables(result, scores := tables.scores_table(result), folder)
    page.headline(*(_verdict(result, task) for task in list(result.tasks)[:MOST_VERDICTS]), *result.verdicts())
    page.warn(*(f"{sentence}: {', '.join(names)}." for sentence, names in result.notes.items()))
    page.warn(seed_warning([trial for variant in result.variants for trial in variant.trials.values()]))
    page.section("", *(f"{task}: {note}" for task, own in result.tasks.items() for note in scoring_notes(own[0].trial)))
    page.section("Scores", scores, "table.csv, table.md and table.tex hold this table.")
    add_findings(page, *result.findings, "Variant")
    add_stages(page, result.chosen)
    page.explore(_explorer(result))
    if unclear := list(_unclear_rows(result)):
        advice = (
            f"More seeds for each of the two, to have an {POWER:.0%} chance of showing a difference as large as the "
            "one seen. It is rough, since few seeds show that difference poorly. Choose the number once: adding seeds "
            "until a test passes makes it pass by chance. To add them: resume -s meta.max_session=N."
        )
        page.section("What would settle the unclear differences", unclear, advice)
    curves = charts.curves_chart(result, "eval", "evaluation"), charts.curves_chart(result, "train", "returns")
    page.filed += [
        *curves,
        *charts.own_metric_charts(result),
        charts.curves_chart(result, "train", "wall_time", in_time=True),
    ]
    _add_aggregates(page, result)
    if result.sensitivities:
        _add_sensitivity(page, result)
    page.section("Each env", charts.scores_chart(result))
    page.section("", f"Brackets hold 95% intervals. {tables.PAIRWISE_CAPTION * (len(result.variants) > 1)}")
    for task, test in result.tests.items():
        names = {variant.number: variant_cell(variant, task) for variant in result.variants if task in variant.trials}
        pairs = [tables.pairwise_table(test, names)] if len(names) > 1 else []
        page.section(task, list(_task_rows(result, task)), *pairs, level=3)
    add_behaviour(page, result.chosen)
    page.section("Spec keys and code that differ")
    differences = {task: _difference_rows(result, task) for task in result.tasks}
    for tasks in group_by(list(differences), lambda task: repr(differences[task])).values():
        page.section(", ".join(tasks), differences[tasks[0]] or "None: the specs and the code are the same.", level=3)


def _verdict(result: ComparisonResult, task: str) -> str:
    marks = group_by(result.variants, lambda variant: result.outcomes[task][variant.number].contrast.mark)
    if len(able := result.tests[task].means) == 1 and any(entry.trial.excess for entry in result.tasks[task]):
        best = result.variants[next(iter(able))]
        return f"{task}: the best is {best.label}, the only one within the limits." * (not best.trials[task].excess)
    if "best" not in marks:
        return ""
    best, *level = marks["best"]
    tied = [variant.label for variant in (*level, *marks.get("tied", ()))]
    others = f"{listed(tied, 6)} cannot be told from it." if tied else "It is clearly ahead of the others."
    others += " Any that are over a limit do not count." * any(entry.trial.excess for entry in result.tasks[task])
    trial = best.trials[task]
    return f"{task}: the best is {best.label}, which scores {trial.score}. {others} {tables.peak_sentence(trial)}"


def _explorer(result: ComparisonResult) -> Explorer:
    settings = [variant.entries[0].learning for variant in result.variants]
    paths = [path for path in differing(settings) if all(path in own for own in settings)]
    lines = [
        Line(
            one.number,
            one.label,
            colour(one.number),
            one.trials,
            {path: own[path] for path in paths},
            one.number < MOST_LINES,
        )
        for one, own in zip(result.variants, settings, strict=True)
    ]
    return Explorer(lines, "variant")


def _write_tables(result: ComparisonResult, scores: ResultTable, folder: Path) -> None:
    rows, aggregates = [], []
    for variant in result.variants:
        rows.append(row := Row(variant=variant.label))
        for task, outcomes in result.outcomes.items():
            score, seeds, (mark, p, more), remark = outcomes[variant.number]
            details = {"seeds": seeds, "mark": mark, "p": p, "more seeds": more, "remark": remark}
            row |= score.columns(task, " ") | {f"{task} {name}": value for name, value in details.items()}
        aggregates.append(row := Row(variant=variant.label))
        for name, estimate in result.aggregates[variant].items():
            row |= estimate.columns(name)
        strata = result.normalised.get(variant, {})
        row |= {"envs": len(strata), "seeds": sum(map(len, strata.values())), "remark": variant.remark()}
    rules: dict[str, Row] = {}
    for task, label, score in ((task, *pair) for task, own in result.rules.items() for pair in own.items()):
        rules.setdefault(label, Row(variant=f"Rule: {label}")).update(score.columns(task, " "))
    rows += rules.values()
    files = {"table.csv": ResultTable(rows).csv(), "aggregate.csv": ResultTable(aggregates).csv()}
    files |= {"table.md": scores.markdown(), "table.tex": latex(scores)}
    if result.sensitivities:
        files["sensitivity.csv"] = ResultTable([row for *_, row in result.sensitivities]).csv()
    for name, text in files.items():
        write_atomic(folder / name, text)


def _unclear_rows(result: ComparisonResult) -> Iterator[Row]:
    for task, outcomes in result.outcomes.items():
        marks = [outcome.contrast.mark for outcome in outcomes]
        for variant, (_, seeds, (mark, p, more), _) in zip(result.variants, outcomes, strict=True):
            if mark == "tied":
                text = f"over {MOST_SEEDS:,}" if more > MOST_SEEDS else f"about {float(f'{more:.2g}'):.0f}"
                row: Row = {"Env": task, "Unclear": variant_cell(variant, task)}
                row |= {"Against": variant_cell(result.variants[marks.index("best")], task), "Corrected p": p}
                needed = TableCell("unknown from one seed" if math.isnan(more) else text, more)
                yield row | {"Seeds so far": seeds, "More seeds": needed}


def _add_aggregates(page: Page, result: ComparisonResult) -> None:
    page.section("Across envs" if len(result.tasks) > 1 else "Normalised scores")
    if lacking := [variant.label for variant in result.variants if variant not in result.normalised]:
        page.warn(f"These variants lack a score on some task, so they have no aggregate: {listed(lacking, 10)}.")
    if not result.normalised:
        return
    rows: list[Row] = [
        Row(Variant=variant_cell(variant))
        | {charts.AGGREGATE_TITLES[name]: estimate for name, estimate in result.aggregates[variant].items()}
        | {
            "Envs": len(strata),
            "Seeds on each": " to ".join(map(str, sorted({f(map(len, strata.values())) for f in (min, max)}))),
        }
        for variant, strata in result.normalised.items()
    ]
    kinds = (charts.aggregate_chart, charts.aggregate_curves_chart, charts.profiles_chart, charts.improvement_chart)
    page.section("", rows, *(chart(result) for chart in kinds))
    if len(rows) > 1 and len(result.tasks) > 1:
        test, names = Significance(list(result.normalised.values())), dict(enumerate(row["Variant"] for row in rows))
        page.section("Head to head, averaged over the envs", tables.pairwise_table(test, names), level=3)
    scales = [{"Env": task, "0 is": s.zero, "1 is": s.one, "Source": s.source} for task, s in result.scales.items()]
    page.section("Normalisation", scales, level=3)


def _add_sensitivity(page: Page, result: ComparisonResult) -> None:
    means = [
        {"Tuned variant": variant_cell(variant), "Mean sensitivity": fmean(row["sensitivity"] for *_, row in own)}
        for variant, own in group_by(result.sensitivities, lambda found: found[0]).items()
    ]
    text = "Sensitivity is how far the median trial falls short of the best, in normalised score. Noise adds to it."
    page.section("Sensitivity to hyperparameters", text, means, charts.sensitivity_chart(result))
    names = short_paths(list(dict.fromkeys(path for *_, row in result.sensitivities for path in row["chosen"])))
    rows = []
    for variant, _, row in result.sensitivities:
        shown = {"variant": variant_cell(variant, row["env"]), "most_important": names.get(row["most_important"], "")}
        shown["chosen"] = ", ".join(f"{names[path]}={brief(value)}" for path, value in row["chosen"].items())
        rows.append({key.replace("_", " ").capitalize(): value for key, value in (row | shown).items()})
    page.section("", rows)


def _task_rows(result: ComparisonResult, task: str) -> Iterator[Row]:
    variants, frames = [variant for variant in result.variants if task in variant.trials], result.shared_frames(task)
    for variant in sorted(variants, key=lambda variant: np.nan_to_num(-variant.trials[task].merit, nan=math.inf)):
        trial, (first, *others) = variant.trials[task], variant.by_task[task]
        row: Row = {"Run": variant_cell(variant, task), "Status": tables.status_cell(trial.outcome)}
        row |= {"Score": trial.score, "IQM": trial.iqm, **tables.effort_cells(trial), **trial.own_scores}
        if frames:
            x, y, *_ = trial_curve(trial, "train", band=False)
            row[f"Training return at {frames:,}"] = float(np.interp(frames, x, y, math.nan)) if len(x) else math.nan
        if trial.retrain_of is not None and first.candidates:
            row["From"] = f"trial {trial.retrain_of} of {len(first.candidates)}, on fresh seeds"
        elif others or len(first.candidates) > 1:
            row["From"] = f"{1 + len(others)} runs" if others else f"trial {trial.number} of {len(first.candidates)}"
        yield row | ({"Trial": str(trial.number)} if first.study_env else {})


def _difference_rows(result: ComparisonResult, task: str) -> list[Row]:
    entries = {variant.label: variant.by_task[task][0] for variant in result.variants if task in variant.by_task}
    files = differing_files([entry.trial.identity for entry in entries.values()])
    columns = {
        label: entry.settings | {f"code of {name}": entry.trial.identity.files.get(name, "")[:6] for name in files}
        for label, entry in entries.items()
    }
    return [
        {"": path} | {label: tables.spec_cell(own.get(path, "")) for label, own in columns.items()}
        for path in differing(list(columns.values()))
    ]
