"""A search started from Python, with classes that exist only in the caller, as in a notebook."""

import importlib
import os
import signal
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
from ray_guard import guarded

import lab
from lab.train.resources import usable_cores

pytestmark = pytest.mark.slow

LEVELS = [5, 1, 9, 20]


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")

    class Flat(gym.Env):
        observation_space, action_space = gym.spaces.Box(-1, 1, (1,), np.float32), gym.spaces.Discrete(2)

        def __init__(self):
            # Trials run in turn. Levels given as `env.kwargs` would be different tasks, which never compete.
            self.level = LEVELS[len(list(data.glob("*/t*/trial.json"))) - 1]

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.zeros(1, np.float32), float(self.level), True, False, {}

    heard, seen = [], {}

    def callback(report):
        heard.append(report)
        if not seen:
            (tuner,) = (child for child in psutil.Process().children() if "tuner" in " ".join(child.cmdline()))
            seen.update(token=tuner.environ()["RAY_AUTH_TOKEN"])
        return not (report.trial == 3 and report.frame == 50)

    spec = {
        "agent": {"algorithm": {"name": "PPO", "time_horizon": 32, "training_epoch": 1}, "net": {"hid_layers": [4]}},
        "env": {"name": "SearchFlat-v0", "max_frame": 100},
        "meta": {
            "max_session": 2,
            "log_frequency": 10,
            "eval": {"episodes": 1, "frequency": 20},
            "search_sampler": "tpe",
            "search_scheduler": {"grace_period": 20, "reduction_factor": 2},
            "search_resources": {"cpu": usable_cores()},  # one at a time, so that ASHA's verdicts are known
            "search_retrain": 0,
            "search_pack": 1,
        },
        "search": {
            "agent.algorithm.gamma__grid_search": [0.5, 0.6, 0.7, 0.8],
            "agent.net.optim_spec.lr__loguniform": [1e-4, 1e-2],
        },
    }
    gym.register("SearchFlat-v0", entry_point=Flat)
    importlib.import_module("lab.report.report"), gym.make("CartPole-v1")  # their libraries set variables
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), os.getcwd()  # noqa: PTH109
    try:
        with guarded():
            run = lab.run(spec, "search", data, callback=callback)
    finally:
        del gym.registry["SearchFlat-v0"]
    after = dict(os.environ), signal.getsignal(signal.SIGTERM), os.getcwd()  # noqa: PTH109
    return SimpleNamespace(run=run, heard=heard, seen=seen, before=before, after=after)


def test_asha_prunes_the_weak_trial_at_the_first_rung_after_it_has_learned(search):
    summary = search.run.summary
    assert list(summary["stop_reason"].fillna("")) == ["", "pruned", "", "callback"]
    assert list(summary["frames"]) == [100, 80, 100, 50]  # its first update is at frame 32
    assert list(summary["score"]) == LEVELS
    assert (search.run.path / "t1" / "s1" / "last.pt").exists()


def test_a_finished_trial_beats_a_higher_one_that_was_cut_short(search):
    assert '"gamma": 0.7' in (search.run.path / "best_spec.json").read_text("utf-8")


def test_the_callback_hears_every_row_in_the_calling_process(search):
    heard = sorted((report.trial, report.session, report.frame) for report in search.heard if report.kind == "train")
    assert heard == sorted(search.run.train[["trial", "session", "frame"]].itertuples(index=False, name=None))


def test_ray_had_a_token_and_the_process_is_left_as_it_was(search):
    assert len(search.seen["token"]) == 64 and search.after == search.before
