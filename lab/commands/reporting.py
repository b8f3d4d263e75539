"""The modes that draw reports."""

from argparse import Namespace
from pathlib import Path

from rich.console import Console

from lab.analysis.compare import write_comparison
from lab.analysis.report import write_report
from lab.analysis.run import load_run
from lab.analysis.table import results_table
from lab.commands import data_dir
from lab.commands.targets import run_target
from lab.errors import SpecError
from lab.storage import new_folder


def report_mode(targets: list[str], arguments: Namespace) -> bool:
    run = load_run(run_target(targets, "report"))
    report = write_report(run.path)
    Console().print(results_table(run))
    print(report)
    return True


def compare_mode(targets: list[str], arguments: Namespace) -> bool:
    if len(targets) < 2:
        raise SpecError("compare takes two or more run folders: RUN_DIR RUN_DIR... compare")
    for target in targets:
        _ = load_run(target).summary  # refuse a damaged run before a folder is made
    print(write_comparison([Path(target) for target in targets], new_folder(data_dir(arguments), "compare")))
    return True
