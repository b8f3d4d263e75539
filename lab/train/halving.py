"""Parts a group of sessions in two, when it has turned out too large for its GPU."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lab.core.processes import torch_threads
from lab.core.rows import Part, regrouped
from lab.core.state import State
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.store.checkpoints import Checkpoints
from lab.store.migrations import upgrade_checkpoint
from lab.train.group import frame_of, fresh_state
from lab.train.plan import Plan, evenly

log = logging.getLogger("lab")


@torch_threads(1)
def halved(plan: Plan, group: int, specs: Mapping[int, Spec], spaces: Spaces, run: Path) -> Plan:
    """The later half becomes a new group, with checkpoints of its own. Raises RowsDiffer if those cannot be made.

    The group's own checkpoints stay as they are, so the run can be resumed wherever this is cut short.
    """
    kept, moved = evenly(plan.groups[group], 2)
    for trial, spec in specs.items():
        if saved := upgrade_checkpoint(Checkpoints(run / f"t{trial}", group).load(log.warning), spec, spaces):
            state = some_sessions(saved, spec, slice(len(kept), len(kept) + len(moved)))
            half = saved | {"device": "cpu", "group": state}
            Checkpoints(run / f"t{trial}", len(plan.groups)).save(frame_of(state), half)
    return replace(plan, groups=[*plan.groups[:group], kept, *plan.groups[group + 1 :], moved])


def some_sessions(checkpoint: State, spec: Spec, rows: slice) -> State:
    """Its group's state, as if that had had only these rows."""
    state = checkpoint["group"]
    if rows == slice(0, count := len(state["sessions"])):
        return dict(state)
    return dict(regrouped([Part(state, rows, count)], fresh_state(spec, Spaces.from_dict(checkpoint["spaces"]), 1)))
