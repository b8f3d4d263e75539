"""Folders that release 1.1 stored still open, play, export, compare and resume. See make_format_2.py."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from make_format_2 import RUNS, STORE, first_actions, mode_of
from test_released_format_1 import command

import lab

pytestmark = pytest.mark.slow

TRAINED = [name for name in RUNS if mode_of(name) == "train"]
ON_RAY = [name for name in RUNS if name not in TRAINED and name.startswith("interrupted")]


@pytest.fixture
def stored(tmp_path):
    def copy(name):
        expected = json.loads((STORE / f"{name}.expected.json").read_text("utf-8"))
        expected["train"] = pd.read_csv(io.StringIO(expected["train"]))
        return shutil.copytree(STORE / name, tmp_path / name), expected

    return copy


def assert_same_rows(ours, theirs):
    ours, theirs = (rows.reset_index(drop=True)[theirs.columns] for rows in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_scores_and_greedy_actions_are_the_same(stored, name):
    path, expected = stored(name)
    run = lab.load_run(path)
    assert run.status == expected["status"]
    np.testing.assert_allclose(run.summary.score, expected["scores"])
    np.testing.assert_allclose(first_actions(lab.load_policy(path, trial=0)), expected["actions"], atol=1e-4)


@pytest.mark.parametrize("name", TRAINED)
def test_training_goes_on_as_it_would_have(stored, name, monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    path, expected = stored(name)
    moved = {"agent.demos": str(STORE / "demos.npz")} if "agent.demos" in RUNS[name][1] else {}
    run = lab.resume(path, expected["resume"] | moved)
    assert (run.status, run.errors) == ("done", [])
    if name == "interrupted_team":  # the release summed the mean over those present, 7, for agents that pay 3 and 7
        assert expected["train"].pop("info.cost").eq(7).all() and run.train["info.cost"].iloc[-1] == 5
    assert_same_rows(run.train, expected["train"])


@pytest.mark.parametrize("name", ON_RAY)
def test_an_interrupted_search_or_study_is_completed(stored, name, monkeypatch, shared_ray):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    path, expected = stored(name)
    before = lab.load_run(path).summary.set_index("trial").stop_reason.dropna()
    run = lab.resume(path)
    assert (run.status, run.errors) == ("done", [])
    assert run.summary.set_index("trial").stop_reason[before.index].tolist() == before.tolist()
    # Up to the next verdict, which today is given on other episodes.
    settled = "trial < 3 and frame <= 160" if "search" in name else "frame > 0"
    assert_same_rows(run.train.query(settled), expected["train"].query(settled))
    assert run.summary.query("status == 'done'").frames.tolist()[:2] == [240, 240]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ON_RAY])
def test_it_is_played_and_exported(stored, name, capsys):
    path, expected = stored(name)
    assert (
        len(json.loads(command(capsys, path, "eval", "--trial", 0, "--episodes", 2).read_text("utf-8"))["episodes"])
        == 2
    )
    program = command(capsys, path, "export", "--trial", 0)
    description = json.loads(program.with_suffix(".json").read_text("utf-8"))
    observation, _ = lab.load_policy(path, trial=0).make_env().reset(seed=0)
    observation = observation[0] if isinstance(observation, list) else observation
    inputs = [
        torch.tensor(observation[entry["path"][0]] if entry["path"] else observation)[None]
        if "path" in entry
        else torch.tensor([[0, 1, 1, 1, 1]], dtype=torch.bool)  # the mask, in the order that this release had
        for entry in description["inputs"]
    ]
    action = np.ravel(torch.export.load(program).module()(*inputs))
    np.testing.assert_allclose(action, expected["actions"][0][: len(action)], atol=1e-4)


def test_they_are_reported_and_compared(stored, capsys, tmp_path):
    runs = {name: stored(name) for name in RUNS if name not in ON_RAY}
    for name in ("packed_search", "population_search", "study"):
        assert "CartPole-v1" in command(capsys, runs[name][0], "report").read_text("utf-8")
    report = command(capsys, *(path for path, _ in runs.values()), "compare", "--data-dir", tmp_path)
    scores = pd.read_csv(report.with_name("summary.csv")).set_index("path").score
    assert {Path(path).name for path in scores.index} == set(runs)
    for name in TRAINED:
        assert scores[str(runs[name][0])] == pytest.approx(runs[name][1]["scores"][0])


EXAMPLES = {
    "spec.json": ["own_parts", "own_array_env"],
    "variants.json": ["kl_ppo", "munchausen_dqn", "mean_sac", "awr", "rnd_ppo"],
    "inventory.json": ["inventory"],
}


@pytest.mark.parametrize(("file", "name"), [(file, name) for file, names in EXAMPLES.items() for name in names])
def test_its_examples_run_unchanged(file, name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    brief = ["-s", "env.max_frame=2200", "-s", "meta.max_session=2", "-s", "meta.eval.frequency=2200"]
    run = lab.load_run(command(capsys, STORE / "examples" / file, name, "train", *brief, "--data-dir", tmp_path))
    assert all(Path(entry).parent == STORE / "examples" for entry in run.spec["meta"]["imports"])
    assert (run.status, run.errors) == ("done", [])
    assert run.train.opt_step.max() > 0 and np.isfinite(run.summary.score[0])


def test_its_example_study_is_still_sound(capsys):
    assert command(capsys, STORE / "examples/study.json", "check").name.startswith("ppo_variants: ok")
