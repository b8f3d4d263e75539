"""Settings that have no effect: those that a block can tell by itself, and the warning for any that were chosen."""

from collections.abc import Iterable, Mapping

from lab.core.errors import warn
from lab.core.options import Options
from lab.ops.schedules import Schedule
from lab.spec.spec import Spec

Reasons = dict[str, str]
"""Spec paths, each with why it has no effect. A reason follows "since" or "where"."""


def unused_in(blocks: Iterable[tuple[str, object]]) -> Reasons:
    """The paths that other keys of their own block leave without effect, whatever their values."""
    reasons: Reasons = {}
    for path, block in blocks:
        if isinstance(block, Options):
            unused = block.idle_keys()
            if isinstance(block, Schedule) and block.name != "no_decay" and block.end_val in (None, block.start_val):
                unused = dict.fromkeys(("name", "start_step", "end_step"), "end_val does not differ from start_val")
            reasons |= {f"{path}.{key}": reason for key, reason in unused.items()}
            reasons |= unused_in((f"{path}.{key}", inner) for key, inner in block)
    return reasons


def warn_of_unused(spec: Spec, reasons: Mapping[str, str]) -> None:
    """Of those paths whose value is not what this spec would get if it left them out."""
    chosen: list[str] = []
    for path in sorted(reasons):  # a block comes before its keys, and speaks for them
        parent, _, key = path.rpartition(".")
        # A schedule or an optimiser that has a name takes nothing from the default one, so it is also left out whole.
        usual = spec.is_default(path) or (parent.endswith("_spec") and spec.is_default(path, parent))
        if not usual and key not in spec.implied_keys and not path.startswith(tuple(chosen)):
            chosen.append(f"{path}.")
            warn(spec.source, f"{path}: has no effect, since {reasons[path]}.")
