"""The modes that use a saved policy. They only add files, in a subfolder named after the mode."""

import itertools
import logging
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydash import get, has
from rich.console import Console
from rich.progress import track

from lab.cli.targets import data_dir, is_run, run_folder, runs_named
from lab.core.errors import SpecError
from lab.core.extras import require_extra
from lab.core.processes import torch_threads
from lab.core.secrecy import masked
from lab.env.make import has_display
from lab.policy.choosing import find_policy, find_trial, read_policy, run_of, sound_sessions
from lab.policy.episodes import PlayedEpisode, Watch, play, with_overrides
from lab.policy.export import export_policy
from lab.policy.playback import Playback
from lab.policy.recording import DatasetRecorder
from lab.policy.saved import SavedPolicy
from lab.policy.scoring import by_column
from lab.results.statistics import mean_interval
from lab.spec.load import SpecFile
from lab.spec.overrides import variables_in
from lab.spec.plain import walk
from lab.spec.read import parse_assignments
from lab.spec.slm.upgrade import unlisted
from lab.store.files import write_atomic
from lab.store.records import FORMAT_VERSION, read_record, write_json
from lab.train.console import logging_to_stderr

log = logging.getLogger("lab")
EVAL_EPISODES = 30
FORMATS = {"enjoy": ("gif", "mp4"), "eval": ("json",), "record": ("minari", "npz"), "export": ("pt2", "onnx")}
EXTRAS = {"mp4": ("video", "av"), "minari": ("minari", "minari", "h5py"), "onnx": ("onnx", "onnxscript")}
Say = Callable[..., None]
"""Prints to the real stdout."""


def _use_policies(targets: list[str], arguments: Namespace) -> bool:
    """Whatever an env prints, stdout keeps to results. Batches are so small that more threads would only wait."""
    mode, say = arguments.words[-1], partial(print, file=sys.stdout, flush=True)
    if (form := arguments.format or FORMATS[mode][0]) not in FORMATS[mode]:
        raise SpecError(f"--format: {mode} writes {' or '.join(FORMATS[mode])}, not {form}.")
    if form in EXTRAS:
        needed_by = "record, without --format npz," if form == "minari" else f"--format {form}"
        require_extra(*EXTRAS[form], needed_by=needed_by)
    count, means = arguments.episodes or (1 if mode == "enjoy" else EVAL_EPISODES), []
    with torch_threads(1), logging_to_stderr(), redirect_stdout(sys.stderr):
        for saved, stem in list(_choose_policies(targets, mode, arguments)):
            if mode == "export":
                _export(saved, stem, form, say)
            elif mode == "enjoy":
                _enjoy(saved, stem, form, count, has_display() and not arguments.format, say)
            elif mode == "record":
                episodes = _played(saved, count, recorder := DatasetRecorder(saved))
                path = stem if form == "minari" else Path(f"{stem}.npz")
                recorder.write_minari(path, episodes) if form == "minari" else recorder.write_npz(path)
                _conclude(saved, episodes, stem, path, say)
            else:
                episodes = _played(saved, count)
                say(f"session {saved.session}: " * (arguments.session == "all"), end="")
                means.append(_conclude(saved, episodes, stem, None, say))
    if arguments.session == "all":
        for name in means[0]:
            say(_mean_of(name, [own[name] for own in means if name in own], "session"))
        say(stem.parent)
    return True


enjoy_mode = eval_mode = record_mode = export_mode = _use_policies


def _enjoy(saved: SavedPolicy, stem: Path, form: str, count: int, in_window: bool, say: Say) -> None:
    def tell(episode: PlayedEpisode) -> None:
        episodes.append(episode)
        say(f"episode {episode.number}: return {episode.score:.6g}, length {episode.length}")

    playback, episodes = Playback(saved, count, tell), list[PlayedEpisode]()
    video = None if in_window and playback.in_window() else playback.into_file(stem, form)
    for note in playback.notes:
        log.warning("%s", note)
    _conclude(saved, episodes, stem, video, say)


def _export(saved: SavedPolicy, stem: Path, form: str, say: Say) -> None:
    program, description = export_policy(saved, form)
    write_json(Path(f"{stem}.json"), description)
    write_atomic(path := Path(f"{stem}.{form}"), program)
    for side in ("inputs", "outputs"):
        say(f"{side}: {', '.join(entry['name'] for entry in description[side])}")
    say(path)


def _choose_policies(targets: list[str], mode: str, arguments: Namespace) -> Iterator[tuple[SavedPolicy, Path]]:
    """Each policy as `--set` changes it, and an unused path, without a suffix, for what the mode writes."""
    if len(targets) not in (1, 2):
        raise SpecError(f"{mode} takes a run folder or a spec: RUN_DIR {mode}, or SPEC_FILE [SPEC_NAME] {mode}")
    overrides = parse_assignments(arguments.set or [])
    source = run_folder(targets[0], arguments)
    looks_like_a_folder = source.parent != Path() and not source.suffix and not os.path.isfile(source)  # noqa: PTH113
    if len(targets) > 1 or not (is_run(source) or source.suffix == ".pt" or looks_like_a_folder):  # it is a spec
        source, overrides = _newest_run(targets, overrides, data_dir(arguments))
    if overrides and mode == "export":
        raise SpecError(f"--set {next(iter(overrides))}: cannot apply to an export. Remove it.")
    if arguments.session == "all" and mode != "eval":
        raise SpecError(f"--session all: {mode} takes one policy. Give a number, or use eval.")
    every = arguments.session == "all"
    for session in sound_sessions(find_trial(source, arguments.trial)) if every else [arguments.session]:
        file = find_policy(source, arguments.trial, session, arguments.which or "best")
        saved, run = read_policy(file), run_of(file)
        log.info("Policy %s, from frame %s", file, f"{saved.frame:,}")
        folder = (run or file.absolute().parent) / mode
        name = "_".join((*file.absolute().parts[-3:-1], file.stem)) if run else file.stem
        taken = {path.stem for path in folder.glob("*")}
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        yield with_overrides(saved, overrides), folder / next(name for name in names if name not in taken)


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


def _played(saved: SavedPolicy, count: int, watch: Watch | None = None) -> list[PlayedEpisode]:
    console, episodes = Console(stderr=True), play(saved, count, watch)
    tracked = track(episodes, "Playing", count, console=console, transient=True, disable=not console.is_terminal)
    return sorted(tracked, key=lambda episode: episode.number)


def _mean_of(name: str, values: Sequence[float], noun: str) -> str:
    mean, low, high = mean_interval(values)
    spread = "" if math.isnan(low) else f", 95% interval [{low:.6g}, {high:.6g}],"
    return f"mean {name} {mean:.6g}{spread} over {len(values)} {noun}(s)"


def _conclude(
    saved: SavedPolicy, episodes: list[PlayedEpisode], stem: Path, made: Path | None, say: Say
) -> dict[str, float]:
    """Prints the means, which it returns, and writes the episodes."""
    columns = by_column({"return": episode.score} | episode.info for episode in episodes)
    interval = zip(("mean", "low", "high"), mean_interval(columns.get("return", [])), strict=True)
    for name, values in columns.items():
        say(_mean_of(name, values, "episode"))
    if cut := [episode.length for episode in episodes if episode.cut]:
        log.warning("%d episode(s) had not ended after %d steps (meta.eval.max_t), and were cut.", len(cut), cut[0])
    record = {
        "format_version": FORMAT_VERSION,
        "session": saved.session,
        "frame": saved.frame,
        **{name: value if math.isfinite(value) else None for name, value in interval},
        "episodes": [
            {"seed": episode.seed, "return": episode.score, "length": episode.length, "cut": episode.cut} | episode.info
            for episode in episodes
        ],
        "env": masked(saved.spec["env"]),
    }
    write_json(path := Path(f"{stem}.json"), record)
    say(made or path)
    return {name: sum(values) / len(values) for name, values in columns.items()}
