"""The mode that validates and builds specs, and rehearses their updates. It writes nothing."""

import sys
from argparse import Namespace

from lab.cli.targets import spec_target
from lab.core.errors import SpecError
from lab.experiment.checking import verdict
from lab.spec.load import SpecFile
from lab.spec.read import parse_assignments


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
                print(verdict(file.build(*entry)))
                passed += 1
            except SpecError as error:
                errors.append(error)
    if errors and (total := passed + len(errors)) > 1:
        print(*(f"error: {error}" for error in errors), sep="\n", file=sys.stderr)
        raise SpecError(f"{file.source}: {len(errors)} of {total} specs cannot run.")
    if errors:
        raise errors[0]
    return True
