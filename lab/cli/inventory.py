"""The mode that lists runs."""

from argparse import Namespace

from lab.cli.targets import data_dir
from lab.core.errors import SpecError
from lab.report.table import ResultTable
from lab.results.inventory import list_runs
from lab.results.wording import brief, counted
from lab.spec.read import parse_assignments


def runs_mode(targets: list[str], arguments: Namespace) -> bool:
    if targets:
        raise SpecError("runs takes no target. Give a folder with --data-dir, and filters with -s PATH=VALUE.")
    runs = list_runs(data_dir(arguments), parse_assignments(arguments.set or []))
    rows = [
        {key: brief(run[key], 60) for key in ("name", "env", "algorithm", "status")}
        | {"score": run["score"], "tags": brief(", ".join(map(str, run["tags"])), 60)}
        | {"size": f"{run['size'] / 1e6:,.1f} MB", "path": brief(str(run["path"]), 4096)}
        for run in runs.to_dict("records")
    ]
    print(*ResultTable(rows).lines(), f"{counted(len(runs), 'run')}, {runs['size'].sum() / 1e6:,.1f} MB", sep="\n")
    return True
