"""The modes that use a saved policy. They only add files, in a subfolder named after the mode."""

import itertools
import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pydash import get, has
from rich.console import Console
from rich.progress import track

from lab.cli.targets import data_dir, is_run, run_folder
from lab.core.errors import SpecError
from lab.core.extras import require_extra
from lab.core.processes import torch_threads
from lab.core.secrecy import masked
from lab.env.make import has_display
from lab.policy import export
from lab.policy.choosing import find_policy, find_trial, read_policy, run_of, runs_with_policies, sound_sessions
from lab.policy.episodes import PlayedEpisode, score, with_overrides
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
from lab.store.records import FORMAT_VERSION, write_json
from lab.train.console import logging_to_stderr

log = logging.getLogger("lab")
EVAL_EPISODES = 30


def enjoy_mode(targets: list[str], arguments: Namespace) -> bool:
    form, count = _format(arguments, "enjoy", ("gif", "mp4")), arguments.episodes or 1
    if form == "mp4":
        require_extra("video", "av", needed_by="--format mp4")
    episodes: list[PlayedEpisode] = []
    stdout = sys.stdout

    def tell(episode: PlayedEpisode) -> None:
        episodes.append(episode)
        print(f"episode {episode.number}: return {episode.score:.6g}, length {episode.length}", file=stdout, flush=True)

    with _playing():
        ((saved, stem),) = _choose_policies(targets, "enjoy", arguments)
        playback = Playback(saved)
        watched = has_display() and not arguments.format and playback.in_window(count, tell)
        video = None if watched else playback.into_file(stem, form, count, tell)
        for note in playback.notes:
            log.warning("%s", note)
    _conclude(saved, episodes, stem, video)
    return True


def eval_mode(targets: list[str], arguments: Namespace) -> bool:
    count, means = arguments.episodes or EVAL_EPISODES, []
    with _playing():
        policies = list(_choose_policies(targets, "eval", arguments))
    for saved, stem in policies:
        with _playing():
            episodes = sorted(_with_progress(score(saved, count), count), key=lambda episode: episode.number)
        if arguments.session == "all":
            print(f"session {saved.session}: ", end="")
        means.append(_conclude(saved, episodes, stem))
    for name in means[0] if arguments.session == "all" else ():
        print(_mean_of(name, [own[name] for own in means if name in own], "session"))
    if arguments.session == "all":
        print(stem.parent)
    return True


def record_mode(targets: list[str], arguments: Namespace) -> bool:
    form, count = _format(arguments, "record", ("minari", "npz")), arguments.episodes or EVAL_EPISODES
    if form == "minari":
        require_extra("minari", "minari", "h5py", needed_by="record, without --format npz,")
    with _playing():
        ((saved, stem),) = _choose_policies(targets, "record", arguments)
        recorder = DatasetRecorder(saved)
        episodes = list(_with_progress(recorder.play(count), count))
        path = stem if form == "minari" else Path(f"{stem}.npz")
        recorder.write_minari(path) if form == "minari" else recorder.write_npz(path)
    _conclude(saved, episodes, stem, path)
    return True


def export_mode(targets: list[str], arguments: Namespace) -> bool:
    form = _format(arguments, "export", export.FORMATS)
    with _playing():
        ((saved, stem),) = _choose_policies(targets, "export", arguments)
        program, description = export.export_policy(saved, form)
    write_json(Path(f"{stem}.json"), description)
    write_atomic(path := Path(f"{stem}.{form}"), program)
    for side in ("inputs", "outputs"):
        print(f"{side}: {', '.join(entry['name'] for entry in description[side])}")
    print(path)
    return True


@contextmanager
def _playing() -> Iterator[None]:
    """Whatever an env prints, stdout keeps to results. Batches are so small that more threads would only wait."""
    with torch_threads(1), logging_to_stderr(), redirect_stdout(sys.stderr):
        yield


def _format(arguments: Namespace, mode: str, choices: Sequence[str]) -> str:
    if arguments.format not in (None, *choices):
        raise SpecError(f"--format: {mode} writes {' or '.join(choices)}, not {arguments.format}.")
    return arguments.format or choices[0]


def _choose_policies(targets: list[str], mode: str, arguments: Namespace) -> Iterator[tuple[SavedPolicy, Path]]:
    """Each policy as `--set` changes it, and an unused path, without a suffix, for what the mode writes."""
    if len(targets) not in (1, 2):
        raise SpecError(f"{mode} takes a run folder or a spec: RUN_DIR {mode}, or SPEC_FILE [SPEC_NAME] {mode}")
    overrides = parse_assignments(arguments.set or [])
    source = _saved_target(targets, arguments)
    if source is None:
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


def _saved_target(targets: list[str], arguments: Namespace) -> Path | None:
    """The run folder or policy file that the words name, or None if they name a spec."""
    if len(targets) > 1:
        return None
    if is_run(path := run_folder(targets[0], arguments)):
        return path
    return path if path.suffix == ".pt" or (path.parent != Path() and not path.suffix and not path.is_file()) else None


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

    runs = [run for run in runs_with_policies(data, set(wanted)) if all(fits(run[1], path) for path in paths)]
    if not runs:
        values = "".join(f" with {key}={value}" for key, value in variables.items())
        raise SpecError(
            f"{data}: has no run of {next(iter(wanted))!r}{values} with a saved policy. "
            "Train it first, or give the --data-dir that it was trained with, or the run's folder."
        )
    return max(runs, key=lambda run: all(get(run[1], path) == x for path, x in overrides.items()))[0], overrides


def _with_progress(episodes: Iterable[PlayedEpisode], count: int) -> Iterable[PlayedEpisode]:
    console = Console(stderr=True)
    return track(episodes, "Playing", count, console=console, transient=True, disable=not console.is_terminal)


def _mean_of(name: str, values: Sequence[float], noun: str) -> str:
    mean, low, high = mean_interval(values)
    spread = "" if math.isnan(low) else f", 95% interval [{low:.6g}, {high:.6g}],"
    return f"mean {name} {mean:.6g}{spread} over {len(values)} {noun}(s)"


def _conclude(
    saved: SavedPolicy, episodes: list[PlayedEpisode], stem: Path, made: Path | None = None
) -> dict[str, float]:
    """Prints the means, which it returns, and writes the episodes."""
    columns = by_column({"return": episode.score} | episode.info for episode in episodes)
    mean, low, high = mean_interval(columns.get("return", []))
    for name, values in columns.items():
        print(_mean_of(name, values, "episode"))
    with logging_to_stderr():
        if cut := [episode.length for episode in episodes if episode.cut]:
            text = "%d episode(s) had not ended after %d steps (meta.eval.max_t), and were cut."
            log.warning(text, len(cut), cut[0])
    record = {
        "format_version": FORMAT_VERSION,
        "session": saved.session,
        "frame": saved.frame,
        "mean": _finite(mean),
        "low": _finite(low),
        "high": _finite(high),
        "episodes": [
            {"seed": episode.seed, "return": episode.score, "length": episode.length, "cut": episode.cut} | episode.info
            for episode in episodes
        ],
        "env": masked(saved.spec["env"]),
    }
    write_json(path := Path(f"{stem}.json"), record)
    print(made or path)
    return {name: sum(values) / len(values) for name, values in columns.items()}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
