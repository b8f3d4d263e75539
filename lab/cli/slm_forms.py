"""SLM Lab's command forms: `enjoy@X`, `eval@X`, `train@X`, and job files."""

import os
import re
from argparse import Namespace
from pathlib import Path

from lab.cli.targets import data_dir, runs_named, spec_target
from lab.core.errors import SpecError, blaming
from lab.spec.load import load_spec, load_specs
from lab.spec.read import parse_assignments, read_file
from lab.store.records import is_run
from lab.train.checks import check

_MODES = {"enjoy": "enjoy", "eval": "eval", "train": "resume"}
_STARTING_MODES = ("dev", "train", "search", "study", "check")
_SAVED_NAME = re.compile(
    r"(?P<name>.+)_t(?P<trial>\d+)(_s(?P<session>\d+))?(?P<best>_ckpt-best)?(?P<spec>_spec\.json)?"
)


def translated(arguments: Namespace) -> list[Namespace]:
    """The commands of our own that this one stands for."""
    *targets, mode = arguments.words
    if not targets and os.path.isfile(mode):  # noqa: PTH113 (never raises)
        return [Namespace(**vars(arguments) | {"words": job}) for job in _checked_jobs(mode, arguments)]
    word, _, saved = mode.partition("@")
    if word not in _MODES or not saved:
        raise SpecError(f"unknown mode {mode!r}. The forms with @ are enjoy@RUN, eval@RUN and train@RUN.")
    run, picks = _find_run(saved, targets, arguments)
    # A whole run resumes. The spec's variables picked the run, and its saved spec has none left.
    picks = {key: value for key, value in picks.items() if getattr(arguments, key) is None and word != "train"}
    paths = [text for text in arguments.set or [] if "." in text.partition("=")[0]] or None
    return [Namespace(**vars(arguments) | picks | {"words": [str(run), _MODES[word]], "set": paths})]


def _find_run(saved: str, targets: list[str], arguments: Namespace) -> tuple[Path, dict[str, object]]:
    """The run folder that follows the @, and the trial, session and policy that it names."""
    if saved == "latest":
        spec = load_spec(*spec_target(targets, "train@latest"), parse_assignments(arguments.set or []))
        return _newest(spec.name, data_dir(arguments)), {}
    picks: dict[str, object] = {}
    if named := _SAVED_NAME.fullmatch(Path(saved).name):
        picks["trial"] = int(named["trial"])
        if named["session"]:
            picks |= {"session": int(named["session"]), "which": "best" if named["best"] or named["spec"] else "last"}
    beside_spec = [Path(targets[0])] if named and targets else []
    for path in (Path(saved), data_dir(arguments) / saved, *beside_spec):
        for folder in (path, *path.parents[:2]):
            if is_run(folder) and (named or os.path.exists(path)):  # noqa: PTH110 (never raises)
                trial = re.match(r"t(\d+)(/|$)", path.relative_to(folder).as_posix())
                return folder, {} if folder == path else ({"trial": int(trial[1])} if trial else {}) | picks
    if named and Path(saved).name == saved:
        return _newest(named["name"], data_dir(arguments)), picks
    raise SpecError(
        f"{saved}: is not in a run folder of this lab. Give a run folder, or latest. SLM Lab's own runs cannot be read."
    )


def _newest(name: str, data: Path) -> Path:
    for run in runs_named(data, [name]):
        return run
    raise SpecError(f"{data}: holds no run of {name!r}. Train it first, or choose another --data-dir.")


def _checked_jobs(file: str, arguments: Namespace) -> list[list[str]]:
    content = read_file(Path(file), file)
    entries = content.items() if isinstance(content, dict) else []
    if not entries or not all(_is_job(modes) for _, modes in entries):
        raise SpecError(
            f"{file}: add a mode after it, such as train. Alone, it should be a job file: "
            '{"SPEC_FILE": {"SPEC_NAME": "MODE"}}.'
        )
    jobs = [[_job_spec(spec, file), name, mode] for spec, modes in entries for name, mode in modes.items()]
    with blaming(file):
        for spec, name, _ in (job for job in jobs if job[2] in _STARTING_MODES):
            for loaded in load_specs(spec, name, parse_assignments(arguments.set or [])):
                check(loaded, depth="reset")
    return jobs


def _is_job(modes: object) -> bool:
    known = (*_STARTING_MODES, *_MODES)
    return isinstance(modes, dict) and bool(modes) and all(str(m).partition("@")[0] in known for m in modes.values())


def _job_spec(spec: str, job_file: str) -> str:
    """Beside the job file, in the working directory, or where SLM Lab keeps its specs."""
    places = (Path(job_file).parent / spec, Path(spec), Path("slm_lab/spec") / spec)
    return next((str(place) for place in places if os.path.isfile(place)), spec)  # noqa: PTH113
