"""The mode that lists runs."""

from argparse import Namespace

from lab.cli.targets import data_dir
from lab.core.errors import SpecError
from lab.results.inventory import list_runs
from lab.results.wording import brief, counted, number
from lab.spec.read import parse_assignments


def runs_mode(targets: list[str], arguments: Namespace) -> bool:
    if targets:
        raise SpecError("runs takes no target. Give a folder with --data-dir, and filters with -s PATH=VALUE.")
    runs = list_runs(data_dir(arguments), parse_assignments(arguments.set or []))
    rows = [["name", "env", "algorithm", "status", "score", "tags", "size", "path"]]
    for run in runs.to_dict("records"):
        texts = [brief(run[key], 60) for key in ("name", "env", "algorithm", "status")]
        tags, size = brief(", ".join(map(str, run["tags"])), 60), f"{run['size'] / 1e6:,.1f} MB"
        rows.append([*texts, number(run["score"]), tags, size, brief(str(run["path"]), 4096)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if len(runs) else ():
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{counted(len(runs), 'run')}, {runs['size'].sum() / 1e6:,.1f} MB")
    return True
