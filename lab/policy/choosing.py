"""Finds and reads the policy files of a run."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydash import get

from lab.core.errors import SpecError, SpecWarning, warn
from lab.core.secrecy import unmasked
from lab.policy.saved import SavedPolicy, run_of
from lab.results.settings import score_sign
from lab.store.files import numbered_folders, reachable
from lab.store.policy_files import no_policy, read_policy_file
from lab.store.records import read_record, read_run_record
from lab.store.user_code import of_policy


def find_policy(path: Path, trial: int | None = None, session: int | None = None, which: str = "best") -> Path:
    """A policy file, given one or a run folder. None picks the best trial, and its best session."""
    if which not in ("best", "last"):
        raise SpecError(f"which: should be 'best' or 'last' (it is {which!r}).")
    path = reachable(path)
    if not path.exists() and (zipped := Path(f"{path}.zip")).is_file():  # Stable-Baselines3 adds the suffix itself
        path = zipped
    if path.is_file():
        if trial is not None or session is not None or which not in ("best", path.stem):
            raise SpecError(f"{path}: is one policy. To pick a trial, a session or the last policy, give a run folder.")
        return path
    folder = find_trial(path, trial)
    if session is None:
        session = best_session(folder)
    if not (file := folder / f"s{session}" / f"{which}.pt").is_file():
        raise SpecError(f"{folder}: has no {which} policy of session {session}. {_choices(folder, 's', 'Sessions')}")
    return file


def find_trial(run: Path, trial: int | None = None) -> Path:
    if not run.exists():
        raise SpecError(f"{run}: not found. Give a run folder or a policy file.")
    if (cells := read_run_record(run).get("cells", [])) and trial is None and len(cells) > 1:
        named = ", ".join(f"{cell['trial']} ({cell['variant']} on {cell['env']})" for cell in cells[:24])
        raise SpecError(f"{run}: is a study, so name a trial with --trial: {named}{', ...' * (len(cells) > 24)}.")
    trial = cells[0]["trial"] if cells and trial is None else trial
    if trial is None:
        trials = list(numbered_folders(run, "t"))
        if not trials:
            raise SpecError(f"{run}: has no policy yet. One is saved at each checkpoint, and at the end.")
        trial = trials[0] if len(trials) == 1 else _best_trial(run)
    if not (folder := run / f"t{trial}").is_dir():
        raise SpecError(f"{run}: has no trial {trial}. {_choices(run, 't', 'Trials')}")
    return folder


def sound_sessions(trial_folder: Path) -> dict[int, float | None]:
    """The best return of each session that has a policy and has not failed. Raises SpecError if there is none."""
    path = trial_folder / "trial.json"
    record = read_record(path)
    saved = [entry for entry in record.get("sessions", []) if any(trial_folder.glob(f"s{entry['session']}/*.pt"))]
    if not saved:
        raise SpecError(f"{trial_folder}: has no policy yet. One is saved at each checkpoint, and at the end.")
    if sound := {entry["session"]: entry["best_return"] for entry in saved if entry["status"] != "failed"}:
        return sound
    raise SpecError(f"{trial_folder}: every session failed. To use a policy from before that, name its session.")


def best_session(trial_folder: Path) -> int:
    returns = sound_sessions(trial_folder)
    sign = score_sign(spec := read_record(trial_folder / "spec.json"))

    def merit(session: int) -> tuple[float, float]:
        value, file, over = returns[session], trial_folder / f"s{session}" / "best.pt", 0.0
        # A run that is going on, or was killed, has not recorded it.
        if (value is None or get(spec, "env.constraints")) and file.is_file():
            value, over = (content := read_policy_file(file)).get("return"), content.get("excess", 0.0)
        return -over, -math.inf if value is None or math.isnan(value) else sign * value

    return max(returns, key=merit)


def read_policy(file: Path, env: Any = None, quiet: bool = False) -> SavedPolicy:
    """Runs none of its code. A model of Stable-Baselines3 needs the `env` that it was trained on."""
    if file.suffix == ".zip":
        from lab.policy.sb3 import imported

        return imported(file, env)
    if env is not None:
        raise SpecError(f"env: {file} knows its env. This is only for a model of Stable-Baselines3, so remove it.")
    content, run = read_policy_file(file), run_of(file)
    if content.get("excess") and not quiet:
        warn(str(file), "was over a limit of env.constraints, and no policy of its session kept within.")
    try:
        saved = SavedPolicy.from_content(content, str(file))
        spec = unmasked(saved.spec, read_record(file.absolute().parent.parent / "spec.json") if run else {})
        return replace(saved, spec=spec, code=of_policy(content.get("code"), run))
    except (LookupError, TypeError):
        raise no_policy(file) from None


def _best_trial(run: Path) -> int:
    from lab.results.ranking import no_single_winner, standings
    from lab.results.trial import read_trials

    trials = read_trials(run)
    if (best := next((trial for trial in standings(trials) if trial.scored), None)) is None:
        raise SpecError(f"{run}: no trial has a score, so none is the best. Name one. {_choices(run, 't', 'Trials')}")
    if caveat := no_single_winner(trials):
        warnings.warn(f"{run}: {caveat} Name a trial to choose.", SpecWarning, stacklevel=1)
    return best.number


def _choices(folder: Path, prefix: str, noun: str) -> str:
    return f"{noun} here: {', '.join(map(str, numbered_folders(folder, prefix))) or 'none'}."
