"""A search reports a score that chose nothing, and a kill decides nothing."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from resume_kit import cue, cues, give, no_report, results, troubled_spec  # noqa: F401
from synthetic_runs import write_run, write_trial

import lab
from lab.experiment.search import Search
from lab.results.ranking import standings
from lab.results.trial import read_trials
from lab.spec.resolve import resolve
from lab.spec.search_space import parse_search

pytestmark = pytest.mark.slow

# ruff: noqa: F811 (fixtures)

GAMMA = "agent.algorithm.gamma"


class Luck:
    """Stands in for training. A session scores N(0, 1), and the same again with the same seed and values."""

    def __init__(self, path):
        self.folder, self.interrupt = SimpleNamespace(path=path), threading.Event()
        self.board = SimpleNamespace()

    def run(self, routine):
        assert not list(routine)

    def train(self, specs, labels):
        for number, spec in specs.items():
            seeds = [[spec.session_seed(k), round(1e6 * spec.algorithm.options.gamma)] for k in range(2)]
            scores = [[k, 100, np.random.default_rng(seed).normal(), 1] for k, seed in enumerate(seeds)]
            folder = write_trial(self.folder.path, number, [], scores, statuses=["done"] * 2, **labels[number])
            (folder / "spec.json").write_text(json.dumps(spec.to_dict()))
        yield from ()


class EveryDraw:
    def __init__(self, spec, space, dispatcher, numbers, *_):
        labels = {number: {"searched": {GAMMA: 0.5 + number / 100}} for number in numbers}
        specs = {number: space.applied(spec, own["searched"]) for number, own in labels.items()}
        self.results, self.run = numbers, lambda: dispatcher.train(specs, labels)


def test_a_search_over_equal_trials_reports_the_true_score_on_average(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.experiment.search.Sweep", EveryDraw)
    raw = {"agent": {"algorithm": "PPO"}, "env": {"name": "CartPole-v1"}, "search": {f"{GAMMA}__uniform": [0.5, 0.9]}}
    found = []
    for seed in range(50):
        spec, path = resolve(raw | {"meta": {"seed": seed, "max_trial": 4}}), write_run(tmp_path / str(seed))
        assert Search(spec, parse_search(spec), Luck(path)).run() == "done"
        winner = standings(read_trials(path))[0]
        found.append([winner.runoff.score.value, winner.retraining.score.value])
    in_runoff, reported = np.mean(found, 0) / np.sqrt(1 / 2 / len(found))  # in standard errors
    assert in_runoff > 4 and abs(reported) < 2


def test_a_trial_that_is_killed_alone_goes_on_from_its_checkpoint(tmp_path, cues, shared_ray, capsys):
    spec = troubled_spec(cues, {"meta.search_retrain": 0, "meta.search_pack": 1, "search": {f"{GAMMA}__choice": [0.9]}})
    sound = lab.run(spec, "search", tmp_path)
    give(cues, cue("be_killed_once", 45))
    run = lab.run(spec, "search", tmp_path)
    assert "killed by SIGKILL at frame 88, and goes on" in capsys.readouterr().err
    assert (run.status, run.errors) == ("done", []) and results(run.path) == results(sound.path)
