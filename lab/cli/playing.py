"""The modes that use a saved policy."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydash import get, has

from lab.cli.targets import data_dir, run_folder, runs_named
from lab.core.errors import SpecError
from lab.policy.modes import record_rule, use_policies
from lab.spec.load import SpecFile
from lab.spec.overrides import variables_in
from lab.spec.plain import walk
from lab.spec.read import parse_assignments
from lab.spec.slm.upgrade import unlisted
from lab.store.records import is_run, read_record
from lab.train.console import logging_to_stderr


def _use_policies(targets: list[str], arguments: Namespace) -> bool:
    """Whatever an env prints, stdout keeps to results."""
    mode, say = arguments.words[-1], partial(print, file=sys.stdout, flush=True)
    if len(targets) not in (1, 2):
        raise SpecError(f"{mode} takes a run folder or a spec: RUN_DIR {mode}, or SPEC_FILE [SPEC_NAME] {mode}")
    overrides, source = parse_assignments(arguments.set or []), run_folder(targets[0], arguments)
    looks_like_a_folder = source.parent != Path() and not source.suffix and not os.path.isfile(source)  # noqa: PTH113
    with logging_to_stderr(), redirect_stdout(sys.stderr):
        if arguments.baseline is not None:
            spec = source if is_run(source) else targets[0]
            say(
                record_rule(
                    spec,
                    arguments.baseline,
                    arguments.episodes,
                    arguments.format,
                    overrides,
                    data_dir(arguments),
                    *targets[1:],
                )
            )
            return True
        if len(targets) > 1 or not (is_run(source) or source.suffix in (".pt", ".zip") or looks_like_a_folder):
            source, overrides = _newest_run(targets, overrides, data_dir(arguments))
        choice = {key: getattr(arguments, key) for key in ("trial", "session", "episodes", "format", "seed")}
        use_policies(mode, source, which=arguments.which or "best", overrides=overrides, say=say, **choice)
    return True


enjoy_mode = eval_mode = record_mode = export_mode = _use_policies


def _newest_run(targets: list[str], given: dict[str, Any], data: Path) -> tuple[Path, dict[str, Any]]:
    """Of those trained with these variables, and with these overrides if any was. Also returns the overrides."""
    variables = {key: value for key, value in given.items() if "." not in key and not isinstance(value, dict)}
    overrides = {key: value for key, value in given.items() if key not in variables}
    file = SpecFile.open(targets[0], variables)
    choices = file.choose(targets[1] if len(targets) > 1 else None)
    wanted = {spec["name"]: spec for spec in (file.build(*choice).to_dict() for choice in choices)}
    paths = [unlisted(path) for path, x in walk(file.specs[choices[0][0]]) if isinstance(x, str) and variables_in(x)]

    def fits(spec: dict[str, Any], path: str) -> bool:
        ours = wanted.get(spec["name"]) or next(iter(wanted.values()))
        while "." in path and not has(ours, path):  # another dialect's key
            path = path.rpartition(".")[0]
        path += next((key for key in (".name", ".type") if has(ours, path + key)), "")  # "PPO" stands for a block
        return bool(get(spec, path) == get(ours, path))

    named, runs = runs_named(data, wanted), {}
    for run in sorted(named, key=lambda run: named[run] == "dev"):
        with suppress(SpecError, LookupError):
            spec = read_record(run / "spec.json")
            if any(run.glob("t*/s*/*.pt")) and all(fits(spec, path) for path in paths):
                runs[run] = spec
    if not runs:
        values = "".join(f" with {key}={value}" for key, value in variables.items())
        raise SpecError(
            f"{data}: has no run of {next(iter(wanted))!r}{values} with a saved policy. "
            "Train it first, or give the --data-dir that it was trained with, or the run's folder."
        )
    return max(runs, key=lambda run: all(get(runs[run], path) == x for path, x in overrides.items())), overrides
