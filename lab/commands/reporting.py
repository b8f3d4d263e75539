"""The modes that draw reports."""

from argparse import Namespace
from pathlib import Path

from lab.analysis.compare import write_comparison
from lab.analysis.report import write_report
from lab.analysis.run import load_run
from lab.analysis.table import comparison_table, results_table, show
from lab.commands import data_dir
from lab.commands.targets import run_folder, run_target
from lab.errors import SpecError
from lab.storage import new_folder


def report_mode(targets: list[str], arguments: Namespace) -> bool:
    run = load_run(run_target(targets, "report", arguments))
    report = write_report(run.path)
    show(results_table(run))
    print(report)
    return True


def compare_mode(targets: list[str], arguments: Namespace) -> bool:
    folders = [folder for target in targets if not _is_comparison(folder := run_folder(target, arguments))]
    if len(folders) < 2:
        raise SpecError("compare takes two or more run folders: RUN_DIR RUN_DIR... compare")
    runs = [load_run(folder) for folder in folders]
    for run in runs:
        _ = run.summary  # refuse a damaged run before a folder is made
    report = write_comparison(folders, new_folder(data_dir(arguments), "compare"))
    show(comparison_table(runs))
    print(report)
    return True


def _is_comparison(folder: Path) -> bool:
    """`data/*` takes in earlier comparisons too."""
    return folder.name.startswith("compare_") and folder.is_dir() and not (folder / "run.json").exists()
