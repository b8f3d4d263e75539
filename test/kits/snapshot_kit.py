"""A user's project, whose env pays what its code says."""

import json

import numpy as np
import pytest

import lab
from lab.core import registry, snapshot

ENV = """
import gymnasium as gym, numpy as np
class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,), np.float32), gym.spaces.Box(-1, 1, (1,), np.float32)
    def __init__(self, factor=1):
        self.factor = factor
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}
    def step(self, action):
        return np.ones(1, np.float32), float(self.pay() * self.factor), True, False, {}
    def pay(self):
        PAY
"""
NET = """
import lab, torch
@lab.register
class MyNet(lab.Net):
    def __init__(self, options, inputs):
        super().__init__()
        self.layer = torch.nn.Linear(inputs.size, 4)
    def forward(self, x):
        from config import PAY
        return self.layer(x).tanh() * PAY
"""
LAZY = "import config; return config.PAY"
LONGER = {"env.max_frame": 32}
SEEN = np.array([[-0.5], [0.25]], np.float32)


def spec_of(env="shop:Shop", net=None, **meta):
    agent = {"algorithm": {"name": "PPO", "time_horizon": 8, "minibatch_size": 8, "training_epoch": 1}}
    meta = {"max_session": 1, "eval": {"episodes": 1, "frequency": 16}, "random_baseline": False} | meta
    agent |= {"net": {"type": net}} if net else {}
    return {"name": "shop", "agent": agent, "env": {"name": env, "max_frame": 16, "num_envs": 1}, "meta": meta}


def project(folder, pay=LAZY, spec=None, **files):
    files = {"shop.py": ENV.replace("PAY", pay), "config.py": "PAY = 1\n", "net.py": NET} | files
    for name, text in (files | {"spec.json": json.dumps(spec or spec_of(net="MyNet", imports=["net.py"]))}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def train(folder, **options):
    return lab.run(lab.load_spec(folder / "spec.json"), data_dir=folder / "runs", **options)


def paid(policy):
    env = policy.make_env()
    env.reset()
    return env.step(np.zeros(1, np.float32))[1]


def record(run):
    return json.loads((run.path / "run.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "callers", {})
    snapshot.Snapshot().install()
