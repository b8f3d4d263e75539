"""The mode that validates and builds specs, and rehearses their updates. It writes nothing."""

import sys
import warnings
from argparse import Namespace

from lab.cli.targets import spec_target
from lab.core.errors import SpecError, SpecWarning
from lab.spaces.spaces import Spaces
from lab.spec.load import SpecFile
from lab.spec.read import parse_assignments
from lab.spec.search_space import parse_search
from lab.spec.spec import Spec
from lab.spec.study import study_cells
from lab.train.checks import check, completed
from lab.train.rehearsal import rehearse


def check_mode(targets: list[str], arguments: Namespace) -> bool:
    path, name = spec_target(targets, "check")
    file = SpecFile.open(path, parse_assignments(arguments.set or []))
    errors, passed = list[SpecError](), 0
    for key in list(file.specs) if name is None else [name]:
        try:
            entries = file.choose(key)
        except SpecError as error:
            errors, entries = [*errors, error], []
        for entry in entries:
            try:
                print(_verdict(completed(file.build(*entry))))
                passed += 1
            except SpecError as error:
                errors.append(error)
    if errors and (total := passed + len(errors)) > 1:
        print(*(f"error: {error}" for error in errors), sep="\n", file=sys.stderr)
        raise SpecError(f"{file.source}: {len(errors)} of {total} specs cannot run.")
    if errors:
        raise errors[0]
    return True


def _check_thoroughly(spec: Spec) -> Spaces:
    spaces, _ = check(spec, depth="episode")
    rehearse(spec, spaces)
    return spaces


def _verdict(spec: Spec) -> str:
    if spec.study:
        from lab.experiment.study import check_cells

        check_cells(cells := study_cells(spec), _check_thoroughly)
        tuning = sum(cell.space.trials for cell in cells if cell.space)
        return f"{spec.name}: ok. A study of {len(cells)} cell(s) of {spec.meta.max_session} session(s)" + (
            f", after {tuning:,} trials of tuning." if tuning else "."
        )
    _check_thoroughly(spec)
    sessions = spec.meta.max_session
    verdict = (
        f"{spec.name}: ok. {spec.algorithm.name} on {spec.env.name}, "
        f"{sessions} session{'s' * (sessions > 1)} of {spec.session_frames:,} frames"
    )
    if spec.search:
        try:
            trials = parse_search(spec).trials
            verdict += f"; a search runs {trials:,} trial{'s' * (trials > 1)}"
        except SpecError as error:
            warnings.warn(f"{error} (This stops search, but not train.)", SpecWarning, stacklevel=1)
    return f"{verdict}." + f"\n{spec.explanation}" * bool(spec.choices)
