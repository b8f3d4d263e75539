"""A group's checkpoints: what they hold, how they are split and joined, and whether training can go on from them.

A checkpoint is always one trial's, as if that had trained alone. So trials can leave a pack, or take after others.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lab.core.errors import SpecError
from lab.core.processes import torch_threads
from lab.core.row_values import RowsDiffer
from lab.core.rows import Part, regrouped
from lab.core.state import State, capture, restore
from lab.env.attributes import Change
from lab.env.generators import OwnGlobals
from lab.env.shared import named
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.store.checkpoints import (
    Checkpoints,
    latest_group,
    load_tensors,
    moved_to,
    require_known_format,
    rewind_to_common_frame,
)
from lab.store.files import numbered_folders
from lab.store.logs import COLUMNS, read_log
from lab.store.migrations import upgrade_checkpoint
from lab.store.policy_files import read_policy_file
from lab.store.records import FORMAT_VERSION, is_finished
from lab.train.group import SessionGroup, frame_of, fresh_state
from lab.train.plan import Plan, evenly

log = logging.getLogger("lab")


class GroupCheckpoints:
    """Those of one group of sessions, of each of some trials. Making one reads them, and notes their `frame` and the
    `spaces` that they are laid out for."""

    def __init__(
        self,
        files: Mapping[int, Checkpoints],
        spec: Spec,
        spaces: Spaces,
        sessions: int,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        rewind_to_common_frame(list(files.values()))
        self.files, self.states, self.splits_for_sure, layouts = files, [], len(files) == 1, []
        self.shared, self.generators = list[Change](), State()
        for checkpoints in files.values():
            if saved := upgrade_checkpoint(checkpoints.load(warn, str(device)), spec, spaces):
                if saved.get("device", "cpu") != device.type != "cpu":  # nothing says which belong on the host
                    saved["group"]["agent"] = moved_to(saved["group"]["agent"], device)
                self.states.append(_some_sessions(saved, spec, slice(0, sessions)))  # it may have been halved since
                self.shared += saved.get("shared", ())
                self.generators = self.generators or saved.get("generators", {})
                layouts.append(Spaces.from_dict(saved["spaces"]))
        self._require_alone(self.shared)
        frames = set(map(frame_of, self.states))
        if len(frames) > 1 or 0 < len(self.states) < len(files) or len({one.observations for one in layouts}) > 1:
            raise RowsDiffer("their checkpoints are of different frames or layouts")
        drawn = tuple(name for one in (spaces, *layouts) for name in one.global_generators)
        self.frame, self.spaces = max(frames, default=0), [*layouts, spaces][0].drawing_from(drawn)

    def take(self, group: SessionGroup) -> State | None:
        """The state for `group` to start from. It is not kept, since it may be as large as the group."""
        with (swapped := OwnGlobals(list(self.generators), 0)):  # inside, it holds the process's own
            swapped.load(restore(None, self.generators))
        states, shared, self.states, self.shared = self.states, self.shared, [], []
        return group.joined(states) | {"shared": shared} if states else None

    def try_splitting(self, group: SessionGroup) -> None:
        """A user's state that mixes the rows is found as soon as it has been trained, before it shows in a log."""
        if not self.splits_for_sure:
            next(group.trial_states())
            self._require_alone(group.shared.changes(large=False))
            self.splits_for_sure = bool(group.agent.algorithm.opt_steps.any())

    def save(self, group: SessionGroup) -> None:
        """A trial with no session left keeps its earlier checkpoint as the newest, so a resume tries them all again."""
        sound = {session.trial for session in group.sessions if session.status != "failed"}
        self._require_alone(shared := group.shared.changes())
        with (swapped := OwnGlobals(self.spaces.global_generators, 0)):
            common = {"shared": shared, "generators": capture(swapped.state())}
        for trial, state in group.trial_states():
            if trial in sound:
                content = {"device": group.device.type, "spaces": self.spaces.to_dict(), "group": state}
                self.files[trial].save(group.frame, content | common)

    def _require_alone(self, shared: list[Change]) -> None:
        if shared and len(self.files) > 1:
            raise RowsDiffer(f"they would share {named(shared)}. If no result depends on that, name it in unsaved")


@torch_threads(1)
def halved(plan: Plan, group: int, specs: Mapping[int, Spec], spaces: Spaces, run: Path) -> Plan:
    """The later half becomes a new group, with checkpoints of its own. Raises RowsDiffer if those cannot be made.

    The group's own checkpoints stay as they are, so the run can be resumed wherever this is cut short.
    """
    kept, moved = evenly(plan.groups[group], 2)
    for trial, spec in specs.items():
        if saved := upgrade_checkpoint(Checkpoints(run / f"t{trial}", group).load(log.warning), spec, spaces):
            state = _some_sessions(saved, spec, slice(len(kept), len(kept) + len(moved)))
            half = saved | {"device": "cpu", "group": state}
            Checkpoints(run / f"t{trial}", len(plan.groups)).save(frame_of(state), half)
    return replace(plan, groups=[*plan.groups[:group], kept, *plan.groups[group + 1 :], moved])


def take_over(weak: Path, strong: Path, groups: int) -> None:
    """Each session goes on from all that the strong trial's has, its memory and envs included, so that the lineage is
    one unbroken run which a schedule of values repeats. Only the session's own record stays."""
    for group in range(groups):
        ours, theirs = Checkpoints(weak, group), Checkpoints(strong, group)
        own, saved = (load_tensors(side.paths()[0], "cpu") for side in (ours, theirs))
        state = saved["group"] | {"sessions": own["group"]["sessions"]}
        ours.save(frame_of(state), saved | {"device": "cpu", "group": state})
        for earlier in ours.paths()[1:]:  # of the line that has ended
            earlier.unlink()


def latest_nets(folder: Path, spec: Spec, spaces: Spaces) -> State | None:
    """Those of the group that wrote a checkpoint last."""
    group = latest_group(folder)
    saved = None if group is None else upgrade_checkpoint(Checkpoints(folder, group).load(log.warning), spec, spaces)
    return saved and saved["group"]["agent"]["nets"]


def _some_sessions(checkpoint: State, spec: Spec, rows: slice) -> State:
    """Its group's state, as if that had had only these rows."""
    state = checkpoint["group"]
    if rows == slice(0, count := len(state["sessions"])):
        return dict(state)
    return dict(regrouped([Part(state, rows, count)], fresh_state(spec, Spaces.from_dict(checkpoint["spaces"]), 1)))


def require_nothing_lost(folder: Path, record: dict[str, Any]) -> None:
    """Raises SpecError if a resume would replace finished work, or rewrite what it cannot read. Changes nothing."""
    require_known_format(folder)
    for kind in COLUMNS:
        read_log(folder / f"{kind}.csv")
    if not record and (any(folder.glob("s*/*.pt")) or any(folder.glob("checkpoint/*.pt"))):
        raise _refusal(folder, "trial.json is missing")
    if any(
        error["session"] is None and "could not be written" in error["message"] for error in record.get("errors", ())
    ):
        return  # a full disk kept its last files from it, and doing that work again is what a resume is for
    for group, numbers in enumerate(record.get("groups", ())):
        sessions = [session for number in numbers if (session := record["sessions"][number])["status"] != "failed"]
        checkpoints, reached = Checkpoints(folder, group), max((session["frame"] for session in sessions), default=0)
        unfinished = [session for session in sessions if not is_finished(session["status"], record)]
        if reached and not unfinished:
            if (checkpoints.sound_frame() or 0) < reached:
                raise _refusal(
                    folder,
                    f"the checkpoint of frame {reached:,}, where it ended, is missing or damaged, as after clean",
                )
        elif any((folder / f"s{session['session']}" / "last.pt").exists() for session in unfinished) and not any(
            checkpoints.folder.glob(f"{checkpoints.prefix}*")
        ):
            raise _refusal(folder, "its checkpoints are missing")


def spaces_to_go_on_with(folder: Path, found: Spaces, env: str) -> Spaces:
    """Those of its saved policies, if it has any, since its nets and memories are laid out for them."""
    for session in numbered_folders(folder, "s").values() if folder.is_dir() else ():
        stored = None
        with contextlib.suppress(Exception):  # a damaged policy is written again from the checkpoint
            content = read_policy_file(session / "last.pt")
            stored, newest = Spaces.from_dict(content["spaces"]), content["format_version"] == FORMAT_VERSION
        if stored is None:
            continue
        if not stored.of_same_env(found):
            raise SpecError(
                f"{folder}: the observations or actions of {env} are no longer those that this run trained on. "
                "Put the env back as it was, or start a new run."
            )
        if found.observations.mask_size and not stored.observations.mask_size:
            log.warning("%s gives an action mask that this run began without, so it goes on without.", env)
            stored = replace(stored, gives_mask=True)
        # Earlier formats did not record these, and they change no layout.
        known = {name: getattr(found, name) for name in ("flags", "observation_wrappers", "fixed_width")}
        return stored if newest else replace(stored, **known)
    return found


def _refusal(folder: Path, reason: str) -> SpecError:
    return SpecError(
        f"{folder}: {reason}, so a resume would train again over its results. Restore that from a copy, or start a "
        f"new run from its weights with meta.init_from set to {folder.parent}."
    )
