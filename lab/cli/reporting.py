"""The modes that draw reports."""

import sys
from argparse import Namespace
from typing import Any

from rich.console import Group

from lab.cli.targets import data_dir, run_folders, run_target
from lab.core.errors import SpecError
from lab.report.comparison import compare
from lab.report.report import write_report
from lab.report.run import load_run
from lab.report.tables import comparison_table, findings_text, results_table, show
from lab.results.wording import brief, listed
from lab.spec.read import parse_assignments


def report_mode(targets: list[str], arguments: Namespace) -> bool:
    report = write_report(
        run_target(targets, "report", arguments), labels=_labels(arguments), math=bool(arguments.math)
    )
    show(results_table(load_run(report.parent)))
    print(report)
    return True


def compare_mode(targets: list[str], arguments: Namespace) -> bool:
    given: dict[str, Any] = {}
    for path, value in parse_assignments(arguments.set or []).items():
        if not f"{path}.".startswith("meta.reference_scores."):
            raise SpecError(f"-s {path}: compare changes no run. Only meta.reference_scores can be set here.")
        given = given | {env: value} if (env := path.removeprefix("meta.reference_scores")[1:]) else value
    folders = run_folders(targets, arguments)
    comparison = compare(
        folders, data_dir(arguments), reference_scores=given, labels=_labels(arguments), math=bool(arguments.math)
    )
    show(comparison_table(comparison.result))
    show(Group(*findings_text(*comparison.result.findings)))
    for sentence, names in comparison.result.notes.items():
        print(f"note: {sentence}: {listed([brief(name, 120) for name in names], 4)}.", file=sys.stderr)
    print(comparison.path / "report.html")
    return True


def _labels(arguments: Namespace) -> dict[str, str] | None:
    """`OLD=NEW`, or `OLD` only to place it. Where a name has an = of its own, `OLD=>NEW`, or `OLD=>` to place it."""
    pairs = (text.partition("=>" if "=>" in text else "=") for text in arguments.label or ())
    return {old: new or old for old, _, new in pairs} or None
