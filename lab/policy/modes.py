"""What enjoy, eval, record and export do with a saved policy. They only add files, in a folder of the mode's name."""

import io
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from lab.core.errors import SpecError, suggest
from lab.core.extras import require_extra
from lab.core.processes import torch_threads
from lab.core.secrecy import masked
from lab.env.inspection import inspect_env
from lab.env.make import has_display
from lab.env.rules import demonstrations
from lab.policy.choosing import find_policy, find_trial, read_policy, sound_sessions
from lab.policy.episodes import PlayedEpisode, Watch, play, with_overrides
from lab.policy.export import export_policy
from lab.policy.playback import Playback
from lab.policy.recording import DatasetRecorder
from lab.policy.saved import SavedPolicy, run_of
from lab.policy.scoring import by_column
from lab.results.statistics import mean_interval
from lab.spec.load import load_spec
from lab.spec.objects import Namer
from lab.spec.overrides import set_paths
from lab.spec.plain import plain
from lab.store.files import folder_stem, write_atomic
from lab.store.records import FORMAT_VERSION, is_run, write_json
from lab.store.user_code import take_snapshot

log = logging.getLogger("lab")
EVAL_EPISODES, MOST_EPISODES = 30, 1_000_000
FORMATS = {"enjoy": ("gif", "mp4"), "eval": ("json",), "record": ("minari", "npz"), "export": ("pt2", "onnx", "c")}
EXTRAS = {"mp4": ("video", "av"), "minari": ("minari", "minari", "h5py"), "onnx": ("onnx", "onnxscript")}
Say = Callable[..., None]
"""Prints a line of the result."""


class Used(NamedTuple):
    path: Path
    """What was written last."""
    episodes: list[dict[str, float]]
    """Those of eval."""


@torch_threads(1)  # batches are so small that more threads would only wait
def use_policies(
    mode: str,
    source: Path | SavedPolicy,
    *,
    trial: int | None = None,
    session: int | str | None = None,
    which: str = "best",
    episodes: int | None = None,
    format: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    say: Say = lambda *_, **__: None,
) -> Used:
    if (form := format or FORMATS[mode][0]) not in FORMATS[mode]:
        raise SpecError(f"--format: {mode} writes {' or '.join(FORMATS[mode])}, not {form}.")
    if form in EXTRAS:
        require_extra(
            *EXTRAS[form], needed_by="record, without --format npz," if form == "minari" else f"--format {form}"
        )
    count, rows, means = _count(episodes, 1 if mode == "enjoy" else EVAL_EPISODES), [], []
    for saved, stem in list(_chosen(mode, source, trial, session, which, plain(dict(overrides or {}), Namer()))):
        if mode == "export":
            path = _export(saved, stem, form, say)
        elif mode == "enjoy":
            path = _enjoy(saved, stem, form, count, has_display() and not format, seed, say)
        elif mode == "record":
            played = _played(saved, count, recorder := DatasetRecorder(saved))
            path = stem if form == "minari" else Path(f"{stem}.npz")
            recorder.write_minari(path, played) if form == "minari" else recorder.write_npz(path)
            _conclude(saved, played, stem, path, say)
        else:
            played, path = _played(saved, count), Path(f"{stem}.json")
            say(f"session {saved.session}: " * (session == "all"), end="")
            means.append(_conclude(saved, played, stem, None, say))
            rows += [{"session": saved.session, "return": x.score, "length": x.length} | x.info for x in played]
    if session == "all":
        for name, values in by_column(means).items():
            say(_mean_of(name, values, "session"))
        say(stem.parent)
    return Used(path, rows)


@torch_threads(1)
def record_rule(
    source: Any, label: str, episodes: int | None, form: str | None, overrides: Any, data: Path, name: str | None = None
) -> Path:
    """A rule's play on the training env, as an .npz file for `agent.demos`. The `source` is a run or a spec."""
    run = source if isinstance(source, Path) and is_run(source) else None
    spec, folder = load_spec(run / "spec.json" if run else source, name, overrides), run or data
    if label not in spec.meta.baselines:
        raise SpecError(f"--baseline: {label!r} is no label of meta.baselines. {suggest(label, spec.meta.baselines)}")
    if form not in (None, "npz"):
        raise SpecError("--format: a rule is recorded as npz. Remove it.")
    count = _count(episodes, EVAL_EPISODES)
    with take_snapshot(spec.to_dict()):
        spaces = inspect_env(spec.env, steps=4).spaces
        arrays: Any = demonstrations(spec.env, spaces, spec.meta.baselines[label], count)
    np.savez_compressed(file := io.BytesIO(), **arrays)
    write_atomic(path := Path(f"{_unused(folder / 'record', folder_stem(label))}.npz"), file.getvalue())
    return path


def _count(episodes: int | None, default: int) -> int:
    count = default if episodes is None else plain(episodes)
    if type(count) is not int or not 1 <= count <= MOST_EPISODES:
        raise SpecError(f"episodes: should be a whole number from 1 to {MOST_EPISODES:,} (it is {episodes!r:.40}).")
    return count


def _unused(folder: Path, name: str) -> Path:
    """A path without a suffix."""
    taken = {other.stem for other in folder.glob("*")}
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return folder / next(name for name in names if name not in taken)


def _enjoy(saved: SavedPolicy, stem: Path, form: str, count: int, in_window: bool, seed: int | None, say: Say) -> Path:
    def tell(episode: PlayedEpisode) -> None:
        episodes.append(episode)
        say(f"episode {episode.number}: return {episode.score:.6g}, length {episode.length}")

    playback, episodes = Playback(saved, count, tell, seed), list[PlayedEpisode]()
    video = None if in_window and playback.in_window() else playback.into_file(stem, form)
    for note in playback.notes:
        log.warning("%s", note)
    _conclude(saved, episodes, stem, video, say)
    return video or Path(f"{stem}.json")


def _export(saved: SavedPolicy, stem: Path, form: str, say: Say) -> Path:
    program, description = export_policy(saved, form)
    for line in description.get("footprint", {}).get("summary", ()):
        say(line)
    write_json(Path(f"{stem}.json"), description)
    write_atomic(path := Path(f"{stem}.{form}"), program)
    for side in ("inputs", "outputs"):
        say(f"{side}: {', '.join(entry['name'] for entry in description[side])}")
    say(path)
    return path


def _chosen(
    mode: str, source: Path | SavedPolicy, trial: int | None, session: Any, which: str, overrides: dict[str, Any]
) -> Iterator[tuple[SavedPolicy, Path]]:
    """Each policy as `overrides` change it, and an unused path, without a suffix, for what the mode writes."""
    opened, path = (None, source.expanduser()) if isinstance(source, Path) else (source, Path(source.source))
    if session == "all" and mode != "eval":
        raise SpecError(f"--session all: {mode} takes one policy. Give a number, or use eval.")
    numbers = sound_sessions(find_trial(path, trial)) if session == "all" else [session]
    files = [find_policy(path, trial, number, which) for number in numbers]
    env: dict[str, Any] = {"env": {}}
    if files[0].suffix == ".zip" and not opened:  # Stable-Baselines3 does not say which env it was
        set_paths(env, {key: overrides.pop(key) for key in list(overrides) if key.startswith("env.")})
    if overrides and mode == "export":
        raise SpecError(f"--set {next(iter(overrides))}: cannot apply to an export. Remove it.")
    for file in files:
        saved, run = opened or read_policy(file, env["env"] or None), run_of(file)
        log.info("Policy %s, from frame %s", file, f"{saved.frame:,}")
        folder = (run or file.absolute().parent) / mode
        name = "_".join((*file.absolute().parts[-3:-1], file.stem)) if run else file.stem
        yield with_overrides(saved, overrides), _unused(folder, name)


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
