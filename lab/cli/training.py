"""The modes that train."""

from argparse import Namespace
from pathlib import Path

from lab.cli.targets import run_target, spec_target
from lab.core.errors import SpecError
from lab.env.make import has_display
from lab.experiment.run import resume_run, start_run
from lab.spec.load import load_specs
from lab.spec.read import parse_assignments
from lab.train.console import logging_to_stderr


def resume_mode(targets: list[str], arguments: Namespace) -> bool:
    overrides = parse_assignments(arguments.set or [])
    run, edited = run_target(targets, "resume", arguments), bool(arguments.edited_code)
    run = run if arguments.trial is None else run / f"t{arguments.trial}"
    return _conclude(resume_run(run, overrides, ray_address=arguments.ray_address, edited_code=edited))


def _start(targets: list[str], arguments: Namespace) -> bool:
    """A spec with `spec_params` stands for several, which run one after another."""
    mode = arguments.words[-1]
    results, specs = [], load_specs(*spec_target(targets, mode), parse_assignments(arguments.set or []))
    if arguments.run_dir is not None and (len(specs) > 1 or not arguments.run_dir):
        raise SpecError("--run-dir: takes one folder, for one spec. Give a folder, and name one of spec_params.")
    for spec in specs:
        path = start_run(
            spec, mode, arguments.data_dir, None, arguments.ray_address, arguments.run_dir, bool(arguments.edited_code)
        )
        if mode == "dev" and has_display():
            from lab.policy.playback import show_if_possible

            with logging_to_stderr():
                show_if_possible(path)
        results.append(_conclude(path))
    return all(results)


dev_mode = train_mode = search_mode = study_mode = _start


def _conclude(path: Path) -> bool:
    from lab.report.run import load_run
    from lab.report.tables import results_table, show

    run = load_run(path)
    show(results_table(run))
    print(path)
    return run.status != "failed" and not run.errors
