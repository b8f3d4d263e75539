"""Folders that release 1.0 stored still open, play, export, compare and resume. See make_format_1.py."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from make_format_1 import STORE, greedy_actions

import lab
from lab.cli import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.name.partition(".")[0] for path in STORE.glob("*.expected.json"))
TRAINED = [name for name in NAMES if "search" not in name]
# Workers of one model race, and replayed rewards are now scaled when they are sampled.
LEARN_DIFFERENTLY = ("a3c", "normalised_rewards")


@pytest.fixture
def stored(tmp_path):
    def copy(name):
        expected = json.loads((STORE / f"{name}.expected.json").read_text("utf-8"))
        return shutil.copytree(STORE / name, tmp_path / name), expected

    return copy


def command(capsys, *words):
    assert main([str(word) for word in words]) == 0
    return Path(capsys.readouterr().out.splitlines()[-1])


def assert_goes_on_as_the_release_did(run, expected, learns_alike=True, rtol=2e-3):
    ours, theirs = run.train.drop(columns="wall_t"), pd.read_csv(io.StringIO(expected["train"]))
    assert (run.status, run.errors) == ("done", [])
    columns = [name for name in theirs if name != "temperature"] if learns_alike else ["session", "frame", "opt_step"]
    pd.testing.assert_frame_equal(ours[columns], theirs[columns], check_dtype=False, rtol=rtol, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_scores_and_greedy_actions_are_the_same(stored, name):
    path, expected = stored(name)
    run = lab.load_run(path)
    assert run.status == expected["status"]
    np.testing.assert_allclose(run.summary.score, expected["scores"])
    np.testing.assert_allclose(greedy_actions(lab.load_policy(path)), expected["actions"], atol=1e-4)


@pytest.mark.parametrize("name", TRAINED)
def test_training_goes_on_as_it_would_have(stored, name, capsys, monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    path, expected = stored(name)
    # A bias before batch normalisation has only rounding for a gradient, which Adam scales up to whole steps.
    # In own_parts, the release took one more step at its old temperature before it stretched that schedule.
    rtol = {"crossq": 3e-2, "own_parts": 1e-2}.get(name, 2e-3)
    run = lab.resume(path, expected["resume"])
    assert_goes_on_as_the_release_did(run, expected, name not in LEARN_DIFFERENTLY, rtol)
    said = capsys.readouterr().err
    assert "action mask that this run began without" in said if name == "odd_spaces" else "warning" not in said


def test_an_interrupted_search_is_completed(stored):
    path, expected = stored("interrupted_search")
    subprocess.run([sys.executable, ROOT / "test/kits/ray_guard.py", path, "resume"], check=True)
    run, drawn = lab.load_run(path), pd.read_csv(io.StringIO(expected["train"]))
    assert (run.status, run.summary.status.tolist()) == ("done", ["done"] * 3)
    np.testing.assert_allclose(run.train.query("trial < 2").entropy, drawn.query("trial < 2").entropy, rtol=1e-3)


@pytest.mark.parametrize("name", ["finished", "interrupted", "search", "recurrent", "prioritised", "own_parts"])
def test_it_is_played_and_exported(stored, name, capsys):
    path, expected = stored(name)
    assert len(json.loads(command(capsys, path, "eval", "--episodes", 2).read_text("utf-8"))["episodes"]) == 2
    assert command(capsys, path, "enjoy").stat().st_size
    program = command(capsys, path, "export")
    state = json.loads(program.with_suffix(".json").read_text("utf-8"))["inputs"][1:]
    observation, _ = lab.load_policy(path).make_env().reset(seed=0)
    inputs = [torch.tensor(observation)[None], *(torch.zeros(1, entry["shape"][1]) for entry in state)]
    action = torch.export.load(program).module()(*inputs)
    np.testing.assert_allclose((action[0] if state else action)[0], expected["actions"][0], atol=1e-4)


def test_they_are_reported_and_compared(stored, capsys, tmp_path):
    runs = {name: stored(name) for name in ("finished", "interrupted", "search", "recurrent", "own_parts")}
    assert "PPO on CartPole-v1" in command(capsys, runs["search"][0], "report").read_text("utf-8")
    report = command(capsys, *(path for path, _ in runs.values()), "compare", "--data-dir", tmp_path)
    scores = pd.read_csv(report.with_name("summary.csv")).set_index("run").score
    assert len(scores) == len(runs)
    assert scores["finished"] == pytest.approx(runs["finished"][1]["scores"][0])


@pytest.mark.parametrize(("name", "score"), [("own_parts", 0.75), ("own_array_env", 0.9)])
def test_its_examples_run_unchanged(name, score, tmp_path):
    words = [STORE / "examples/spec.json", name, "train", "-s", "meta.max_session=2", "--data-dir", tmp_path]
    result = subprocess.run([sys.executable, ROOT / "run_lab.py", *words], capture_output=True, text=True, check=True)
    assert "warning" not in result.stderr
    assert lab.load_run(result.stdout.splitlines()[-1]).summary.score[0] > score
