"""The modes that draw reports."""

import sys
from argparse import Namespace

from lab.analysis.compare import write_comparison
from lab.analysis.lineup import Lineup, is_comparison
from lab.analysis.report import write_report
from lab.analysis.run import load_run
from lab.analysis.table import comparison_table, results_table, show
from lab.analysis.wording import brief, listed
from lab.cli.modes import data_dir
from lab.cli.targets import run_folder, run_target
from lab.errors import SpecError
from lab.store.files import new_folder


def report_mode(targets: list[str], arguments: Namespace) -> bool:
    run = load_run(run_target(targets, "report", arguments))
    report = write_report(run.path)
    show(results_table(run))
    print(report)
    return True


def compare_mode(targets: list[str], arguments: Namespace) -> bool:
    folders = [run_folder(target, arguments) for target in targets]
    if sum(not is_comparison(folder) for folder in folders) < 2:
        raise SpecError("compare takes two or more run folders: RUN_DIR RUN_DIR... compare")
    lineup = Lineup(folders)
    report = write_comparison(lineup, new_folder(data_dir(arguments), "compare"))
    show(comparison_table(lineup.entrants))
    for concern, names in lineup.concerns:
        print(f"note: {concern}: {listed([brief(name, 120) for name in names], 4)}.", file=sys.stderr)
    print(report)
    return True
