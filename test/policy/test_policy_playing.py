import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from policy_kit import command, save_policy, scrambled_agent, spec_for

import lab
from lab.policy import playback
from lab.policy.episodes import PlayedEpisode
from lab.policy.screens import Gif


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setattr("lab.policy.modes.has_display", lambda: False)


@pytest.fixture
def walker(tmp_path):
    return lambda **kwargs: save_policy(scrambled_agent(spec_for(env="Walk", kwargs=kwargs)), tmp_path / "walker.pt")


def gif_frames(path):
    with Image.open(path) as image:
        return [(np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]


def test_the_gif_holds_every_frame_at_the_envs_pace(walker, capsys):
    status, out, _ = command(capsys, walker(), "enjoy", "--episodes", 2)
    assert status == 0 and out[:2] == ["episode 0: return 5, length 5", "episode 1: return 5, length 5"]
    frames = gif_frames(out[-1])
    assert [(pixels[10, 10, 0], pixels[0, 0, 0], duration) for pixels, duration in frames] == 2 * [
        (40 * step, 0, 100) for step in range(6)
    ]


def test_a_fast_env_is_drawn_at_some_steps_only(walker, capsys):
    frames = gif_frames(command(capsys, walker(fps=100), "enjoy")[1][-1])
    assert [(pixels[10, 10, 0], duration) for pixels, duration in frames] == [(0, 20), (80, 20), (160, 20)]


def test_the_mp4_holds_every_frame(walker, capsys):
    av = pytest.importorskip("av")
    with av.open(command(capsys, walker(), "enjoy", "--format", "mp4")[1][-1]) as video:
        levels = [frame.to_ndarray(format="rgb24")[14, 20, 0] for frame in video.decode(video=0)]
        assert video.streams.video[0].average_rate == 10
    np.testing.assert_allclose(levels, np.arange(6) * 40, atol=8)


def test_a_gif_keeps_no_frames_in_memory():
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    with Path(os.devnull).open("wb") as file:
        gif = Gif(file, 30)
        gif.show(Image.fromarray(noise[1]))
        tracemalloc.start()
        for index in range(300):
            gif.show(Image.fromarray(noise[index % 2]))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 300 * 64 * 64 / 2


def test_a_text_env_gives_a_transcript(walker, capsys):
    path = Path(command(capsys, walker(modes=["ansi"], length=2), "enjoy")[1][-1])
    assert path.suffix == ".txt" and path.read_text("utf-8") == "step 0\n\nstep 1\n\nstep 2\n\n"


@pytest.mark.parametrize(("kwargs", "why"), [({"modes": []}, "no rgb_array"), ({"breaks": "render"}, "no paint")])
def test_an_env_that_cannot_be_drawn_still_gets_its_returns(walker, capsys, kwargs, why):
    status, out, err = command(capsys, walker(**kwargs), "enjoy")
    assert status == 0 and out[0] == "episode 0: return 5, length 5" and why in err
    assert list(Path(out[-1]).parent.iterdir()) == [Path(out[-1])]
    assert json.loads(Path(out[-1]).read_text("utf-8"))["mean"] == 5


def test_an_endless_episode_and_its_video_are_cut(walker, capsys, monkeypatch):
    monkeypatch.setattr(playback, "VIDEO_SECONDS", 1)
    status, out, err = command(capsys, walker(length=None), "enjoy", "-s", "meta.eval.max_t=40")
    assert status == 0 and out[0] == "episode 0: return 40, length 40"
    assert "were cut" in err and "video ends" in err and len(gif_frames(out[-1])) == 10


def test_set_changes_the_env(walker, capsys):
    _, out, _ = command(capsys, walker(), "eval", "--episodes", 12, "-s", "env.kwargs.pay=2", "-s", "env.max_t=3")
    assert out[0] == "mean return 6, 95% interval [6, 6], over 12 episode(s)"


def test_an_env_that_raises_fails_with_its_cause(walker, capsys):
    status, _, err = command(capsys, file := walker(breaks="step"), "enjoy")
    assert status == 1 and "the leg fell off" in err and not any(file.parent.glob("enjoy/*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "-s", "env.normalize_obs=true"], "cannot apply to a saved policy"),
        (["eval", "-s", "env.name=Pendulum-v1"], "not those that the policy was trained on"),
        (["eval", "-s", "env.kwargs.wings=2"], "could not be made"),
        (["eval", "-s", "env.max_t=-1"], "env.max_t"),
        (["eval", "--session", "1"], "is one policy"),
        (["enjoy", "--format", "onnx"], "gif or mp4"),
        (["export", "--format", "gif"], "pt2 or onnx"),
        (["export", "-s", "env.max_t=3"], "cannot apply to an export"),
    ],
)
def test_bad_requests_write_nothing(walker, capsys, words, message):
    status, _, err = command(capsys, file := walker(), *words)
    assert status == 2 and message in err and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(("mode", "form", "module"), [("enjoy", "mp4", "av"), ("export", "onnx", "onnxscript")])
def test_a_missing_extra_comes_with_its_install_command(walker, capsys, monkeypatch, mode, form, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, err = command(capsys, walker(), mode, "--format", form)
    assert status == 2 and "pip install" in err


def enjoy_in_a_process(file, prefix=()):
    unwanted = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER")
    environment = {key: value for key, value in os.environ.items() if key not in unwanted}
    line = [*prefix, sys.executable, Path(lab.__file__).parent.parent / "run_lab.py", file, "enjoy"]
    return subprocess.run(line, env=environment, cwd=file.parent, capture_output=True, text=True, check=True)


@pytest.mark.slow
@pytest.mark.linux
def test_mujoco_is_filmed_without_a_display(tmp_path):
    pytest.importorskip("mujoco")
    spec = spec_for(env="Reacher-v5", max_t=3, kwargs={"width": 64, "height": 64})
    done = enjoy_in_a_process(save_policy(scrambled_agent(spec), tmp_path / "policy.pt"))
    if "could not be drawn" in done.stderr and "EGL" in done.stderr.upper():
        pytest.skip("this machine has no EGL library")
    frames = gif_frames(done.stdout.splitlines()[-1])
    assert len(frames) == 4 and frames[0][0].std() > 5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs a virtual display")
def test_with_a_display_it_plays_in_a_window(tmp_path):
    file = save_policy(scrambled_agent(spec_for(env="CartPole-v1", max_t=4)), tmp_path / "policy.pt")
    done = enjoy_in_a_process(file, prefix=["xvfb-run", "-a"])
    assert "return 4, length 4" in done.stdout and "warning" not in done.stderr
    assert [path.name for path in (tmp_path / "enjoy").iterdir()] == ["policy.json"]


def test_evaluation_videos_leave_training_as_it_was(tmp_path):
    runs = []
    for video in (False, True):
        meta = {"max_session": 2, "eval": {"frequency": 64, "episodes": 1, "video": video}}
        spec = spec_for({"name": "PPO", "time_horizon": 32}, None, "Walk", meta, max_frame=128, kwargs={"lucky": True})
        runs.append(lab.run(spec, data_dir=tmp_path))
    assert runs[0].train.drop(columns="wall_t").equals(runs[1].train.drop(columns="wall_t"))
    torch.testing.assert_close(*(torch.load(run.path / "t0/s1/last.pt")["nets"] for run in runs), rtol=0, atol=0)
    assert [sorted(int(path.stem) for path in run.path.glob("t0/s1/video/*")) for run in runs] == [[], [64, 128]]


def test_the_mean_of_all_sessions_counts_one_that_never_succeeded(tmp_path, capsys, monkeypatch):
    spec = spec_for("Random", env="Walk", max_frame=8, meta={"max_session": 2, "eval": {"episodes": 0}})
    run = lab.run(spec, data_dir=tmp_path).path

    def played(saved, count):
        return [PlayedEpisode(0, 0, info={"info.is_success": 1.0} if saved.session == lucky else {})]

    monkeypatch.setattr("lab.policy.modes._played", played)
    for lucky in (0, 1):  # noqa: B007 (`played` reads it)
        _, out, _ = command(capsys, run, "eval", "--session", "all")
        assert out[-2].startswith("mean info.is_success 0.5,") and out[-2].endswith("over 2 session(s)")


@pytest.mark.parametrize("episodes", [0, -1, 2.5])
def test_a_rule_is_recorded_for_a_whole_number_of_episodes(tmp_path, monkeypatch, episodes):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lab.SpecError, match="episodes: should be a whole number"):
        lab.record(spec_for(env="Walk", meta={"baselines": {"rule": "builtins:len"}}), episodes, baseline="rule")
