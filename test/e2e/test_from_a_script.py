"""Python objects in a spec, a function for each mode, and a real notebook."""

import collections
import http
import json
import pickle
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from jupyter_client.manager import start_new_kernel

import lab

pytestmark = pytest.mark.slow
SCRIPT = """
import gymnasium as gym, numpy as np, torch, lab

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, prices, tax):
        self.pay = tax(prices.sum())

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay, True, False, {"sold": 2}

class Body(torch.nn.Sequential):
    def __init__(self, options, inputs):
        super().__init__(torch.nn.Linear(inputs.size, 7), torch.nn.SiLU())

class PPO(lab.PPO):
    pass

spec = {
    "agent": {
        "algorithm": {"name": PPO, "time_horizon": 32},
        "net": {"type": Body, "optim_spec": {"name": torch.optim.AdamW}},
    },
    "env": {
        "name": lambda **kwargs: Shop(**kwargs),
        "kwargs": {"prices": np.ones(100_000), "tax": lambda total: total / 1000},
        "wrappers": [lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1)],
        "log_info": {"sold": "sum"},
        "max_frame": 64,
    },
    "meta": {"max_session": 2},
}
run = lab.run(lab.load_spec(spec), run_dir="run")
"""


class Pays(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(2, self.t / 4, np.float32), float(np.sum(self.pay)), self.t == 4, False, {}


def small(env, algorithm="Random", frames=20, **keys):
    return {
        "agent": {"algorithm": algorithm},
        "env": {"name": env, "max_frame": frames, **keys},
        "meta": {"max_session": 1},
    }


def test_a_scripts_objects_come_back_in_another_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    (tmp_path / "script.py").unlink()
    run = lab.resume(tmp_path / "run", {"env.max_frame": 128})
    assert (run.status, run.spec["agent"]["net"]["type"], run.summary["frames"][0]) == ("done", "Body", 128)
    episodes = lab.evaluate(run, episodes=3, session="all")
    assert episodes.to_dict("list") == {
        "session": [0] * 3 + [1] * 3,
        "return": [101] * 6,
        "length": [1] * 6,
        "info.sold": [2] * 6,
    }
    program = torch.export.load(lab.export(run, format="pt2")).module()
    assert program(torch.ones(1, 1)).item() == lab.load_policy(run).act(np.ones(1))
    assert np.load(lab.record(run, episodes=2, format="npz"))["rewards"].tolist() == [101, 101]
    assert json.loads(lab.enjoy(run, format="gif").read_text("utf-8"))["mean"] == 101
    assert lab.write_report(run) == run.path / "report.html"


def test_loaded_specs_keep_their_own_objects(tmp_path):
    specs = [lab.load_spec(small(partial(Pays, pay))) for pay in (1, 2)]
    specs += [lab.load_spec(small(Pays, kwargs={"pay": pd.Series([pay, 1])})) for pay in (2, 3)]
    assert json.loads(json.dumps(specs[0]))["env"]["name"].startswith("Pays_")
    runs = [lab.run(spec, data_dir=tmp_path) for spec in specs]
    assert [run.summary["score"][0] for run in runs] == [4, 8, 12, 16]
    assert len(lab.compare(runs, tmp_path).result.tasks) == 4
    assert [lab.run(run.spec, data_dir=tmp_path).summary["score"][0] for run in runs[::2]] == [4, 12]
    assert lab.evaluate(runs[2], 1, overrides={"env.kwargs.pay": pd.Series([5, 5])})["return"].tolist() == [40]


Pair = collections.namedtuple("Pair", "first second")
ODD_VALUES = [Pair(1, 2), http.HTTPStatus.OK, collections.defaultdict(list), np.array(["a"]), np.zeros((0, 3))]
ODD_VALUES += [
    np.array([np.nan]),
    float("nan"),
    {0: 1.0},
    [0.5] * 60_000,
    (1, 2),
    gym.spaces.Dict(a=gym.spaces.Discrete(2)),
]


def test_an_env_gets_its_arguments_as_they_were_given(tmp_path):
    def make(**given):
        return Pays(float([repr(value) for value in given.values()] == wanted))

    wanted = list(map(repr, ODD_VALUES))
    spec = small(make, kwargs={f"value{index}": value for index, value in enumerate(ODD_VALUES)})
    assert lab.run(spec, data_dir=tmp_path).summary["score"][0] == 4


def test_one_env_cannot_serve_all_sessions():
    env = Pays()
    for name in (env, lambda: env):
        with pytest.raises(lab.SpecError, match="its own"):
            lab.check(small(name))
    assert "ok. PPO on Pays" in lab.check(small(Pays, lab.PPO, 2000))
    assert "PPO" in set(lab.list_components()["name"])


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_policy_pickles_mid_episode_and_gives_values_in_the_envs_units(tmp_path, algorithm):
    spec = small(partial(Pays, 1000.0), {"name": algorithm, "gamma": 0.5}, 8000, frame_op="concat", frame_op_len=2)
    policy = lab.load_policy(lab.run(spec, data_dir=tmp_path), which="last")
    for step, value in enumerate([1875, 1750, 1500]):
        obs = np.full(2, step / 4, np.float32)
        assert policy.value(obs) == pytest.approx(value, rel=0.05)
        chances, copy = policy.probabilities(obs), pickle.loads(pickle.dumps(policy))
        assert chances.sum() == pytest.approx(1) and policy.probabilities(obs, action_mask=[0, 1, 0]).tolist() == [
            0,
            1,
            0,
        ]
        assert pickle.loads(pickle.dumps(policy)).act(obs) == chances.argmax()
        (action, state), (same, same_state) = policy.predict(obs), copy.predict(obs)
        assert action == same and np.array_equal(state, same_state)
    policy.predict(obs, state, episode_start=np.array([True]))
    assert policy.predict(obs)[1][0].tolist() == [[1, 0.5, 0.5]]


def test_in_a_jupyter_kernel(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    shown = []
    try:
        for cell in (SCRIPT.replace('"max_frame": 64', '"max_frame": 3000'), "run", "lab.evaluate(run, 2)"):
            reply = client.execute_interactive(cell, timeout=600, output_hook=shown.append)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    bars = [message["content"]["data"] for message in shown if message["msg_type"] == "update_display_data"]
    assert "100%" in bars[-1]["text/html"] and "━" in bars[-1]["text/html"]
    assert not any("warning" in message["content"].get("text", "") for message in shown)
    run, episodes = (
        message["content"]["data"]["text/html"] for message in shown if message["msg_type"] == "execute_result"
    )
    assert "<img" in run and "info.sold" in episodes
