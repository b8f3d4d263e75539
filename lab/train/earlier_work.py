"""What a trial's folder already holds, and whether training can go on from it without losing any."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.spaces.spaces import Spaces
from lab.store.checkpoints import Checkpoints, require_known_format
from lab.store.files import numbered_folders
from lab.store.logs import COLUMNS, read_log
from lab.store.policy_files import read_policy_file
from lab.store.records import FORMAT_VERSION, is_finished

log = logging.getLogger("lab")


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
                raise _refusal(folder, f"the checkpoint of frame {reached:,}, where it ended, is missing or damaged")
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
