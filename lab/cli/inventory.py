"""The modes that list runs, stop them and clean them."""

import math
import sys
from argparse import Namespace

from lab.cli.targets import data_dir, run_folders, run_target
from lab.core.errors import SpecError
from lab.report.table import ResultTable, TableCell
from lab.results.inventory import list_runs
from lab.results.wording import brief, counted
from lab.spec.read import parse_assignments
from lab.store.housekeeping import needless, remove, size_of, stop


def runs_mode(targets: list[str], arguments: Namespace) -> bool:
    if targets:
        raise SpecError("runs takes no target. Give a folder with --data-dir, and filters with -s PATH=VALUE.")
    runs = list_runs(data_dir(arguments), parse_assignments(arguments.set or []))
    rows = [
        {key: brief(run[key], 60) for key in ("name", "env", "algorithm", "mode", "status")}
        | {"progress": TableCell("" if math.isnan(share := run["progress"]) else f"{math.floor(100 * share)}%", share)}
        | {"score": run["score"], "tags": brief(", ".join(map(str, run["tags"])), 60)}
        | {"size": f"{run['size'] / 1e6:,.1f} MB", "path": brief(str(run["path"]), 4096)}
        for run in runs.to_dict("records")
    ]
    print(*ResultTable(rows).lines(), f"{counted(len(runs), 'run')}, {runs['size'].sum() / 1e6:,.1f} MB", sep="\n")
    return True


def stop_mode(targets: list[str], arguments: Namespace) -> bool:
    stopped = stop(run := run_target(targets, "stop", arguments))
    print("It has checkpointed and stopped. To go on, resume it." if stopped else "It is not running.", file=sys.stderr)
    print(run)
    return True


def clean_mode(targets: list[str], arguments: Namespace) -> bool:
    """Among several runs, those that cannot be cleaned are passed over."""
    if not targets:
        raise SpecError("clean takes one or more run folders: RUN_DIR... clean. For all of them, give data/*.")
    for run in (runs := run_folders(targets, arguments)):
        try:
            folders = needless(run)
        except SpecError as error:
            if len(runs) == 1:
                raise
            print(f"note: {error}", file=sys.stderr)
            continue
        freed = f"{sum(map(size_of, folders)) / 1e6:,.1f} MB, the checkpoints of {counted(len(folders), 'trial')}"
        verb = "would free" if arguments.dry_run else "freeing"
        print(
            f"{run}: {verb} {freed}. Policies and logs stay." if folders else f"{run}: has nothing to free.", flush=True
        )
        if not arguments.dry_run:
            remove(run, folders)
    return True
