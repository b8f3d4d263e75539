"""Small envs, and policies that are saved without training."""

import hashlib
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from lab.agent import Agent
from lab.cli import main
from lab.spec.resolve import resolve
from lab.store.checkpoints import save_tensors
from lab.train.checks import spaces_of

IMAGE = spaces.Box(0, 255, (14, 12, 3), np.uint8)
VECTOR = spaces.Box(-3, 3, (4,), np.float32)
OBSERVATIONS = {
    "vector": VECTOR,
    "image": IMAGE,
    "offset": spaces.Discrete(2, start=10),
    "scalar": spaces.Box(-100, 100, (1,), np.float32),
    "mixed": spaces.Dict(
        camera=IMAGE,
        arm=spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=1)]),
        switches=spaces.MultiBinary(2),
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(5),
    "offset": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "binary": spaces.MultiBinary(3),
    "box": spaces.Box(np.float32([0, -2]), np.float32([1, 6])),
    "grid": spaces.Box(-2, 2, (2, 2), np.float64),
}


class Noise(gym.Env):
    """Random observations from any of the spaces above. It refuses actions outside its space or its mask."""

    def __init__(self, observation="vector", action="discrete", masked=False):
        self.observation_space, self.action_space, self.masked = OBSERVATIONS[observation], ACTIONS[action], masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masked or isinstance(self.mask, tuple) or self.mask[action]
        observation, info = self._observe()
        return observation, 1.0, bool(self.np_random.random() < 0.25), False, info

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        if not self.masked:
            return self.observation_space.sample(), {}
        sizes = getattr(self.action_space, "nvec", None)
        self.mask = self._mask(self.action_space.n) if sizes is None else tuple(map(self._mask, sizes))
        return self.observation_space.sample(), {"action_mask": self.mask}

    def _mask(self, size):
        return (self.np_random.permutation(size) < max(1, size // 2)).astype(np.int8)


class Walk(gym.Env):
    """Gives `pay` for each of `length` steps, and draws the step number as a grey level or as text."""

    observation_space, action_space = VECTOR, spaces.Discrete(2)

    def __init__(self, render_mode=None, modes=("rgb_array",), fps=10, length=5, pay=1.0, breaks=None, lucky=False):
        self.metadata = {"render_modes": list(modes), "render_fps": fps}
        self.render_mode, self.length, self.pay, self.breaks, self.lucky = render_mode, length, pay, breaks, lucky

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        if self.breaks == "step":
            raise RuntimeError("the leg fell off")
        self.steps += 1
        luck = random.random() + np.random.random() + torch.rand(()).item() if self.lucky else 0
        return np.zeros(4, np.float32), self.pay + luck, self.steps == self.length, False, {}

    def render(self):
        if self.breaks == "render":
            raise RuntimeError("no paint")
        if self.render_mode == "ansi":
            return f"step {self.steps}"
        frame = np.zeros((21, 33, 3), np.uint8)
        frame[5:, 8:] = self.steps * 40 % 256
        return frame


def spec_for(algorithm="PPO", net=None, env="Noise", meta=None, **options):
    """Keys of the `env` block are given as keywords."""
    name = f"policy_kit:{env}" if env in ("Noise", "Walk") else env
    agent = {"algorithm": algorithm} | ({"net": net} if net else {})
    return {"name": "kit", "agent": agent, "env": {"name": name, **options}, "meta": meta or {}}


def scrambled_agent(raw):
    """Its weights, running statistics and normaliser are all far from where they start."""
    spec = resolve(raw)
    agent = Agent(spec, spaces_of(spec), [0])
    generator = torch.Generator().manual_seed(0)
    weights = agent.weights(0)
    for state in weights["nets"][0]:
        for key, values in state.items():
            if key.endswith("running_var"):
                values.uniform_(0.5, 2, generator=generator)
            elif values.is_floating_point():
                values.normal_(0, 1.5 / values[0].numel() ** 0.5 if values.dim() > 1 else 0.1, generator=generator)
                values += key.endswith("weight") and values.dim() == 1
    weights["normalizer"]["mean"].normal_(0, 1, generator=generator)
    weights["normalizer"]["std"].uniform_(0.2, 2, generator=generator)
    agent.load_weights(0, weights)
    return agent


def save_policy(agent, path, frame=0):
    content = {"spec": agent.spec.to_dict(), "spaces": agent.spaces.to_dict(), "session": 0, "frame": frame}
    save_tensors(path, content | {"return": None} | agent.weights(0))
    return path


def command(capsys, *words):
    """The exit status, the lines of stdout, and stderr."""
    capsys.readouterr()
    status = main(list(map(str, words)))
    out, err = capsys.readouterr()
    return status, out.splitlines(), err


def fingerprint(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}


def _noise(algorithm, net, observation="vector", action="discrete", masked=False, **options):
    return spec_for(algorithm, net, kwargs={"observation": observation, "action": action, "masked": masked}, **options)


_CONV = {"conv_hid_layers": [[4, 3, 2], [4, 2, 1]], "fc_hid_layers": [16]}
_CELLS = {"type": "RecurrentNet", "fc_hid_layers": [16], "rnn_hidden_size": 16}
CASES = {
    "mlp": _noise("PPO", None, action="offset", normalize_obs=True),
    "dueling_masked": _noise("DQN", {"type": "DuelingMLPNet", "batch_norm": True}, masked=True, frame_op="concat"),
    "conv": _noise(
        "TD3",
        {"type": "ConvNet", "batch_norm": True, **_CONV},
        "image",
        "grid",
        image_downsize=[9, 8],
        frame_op="stack",
        frame_op_len=3,
    ),
    "mixed": _noise("PPO", {"type": "ConvNet", **_CONV}, "mixed", "multi", True, normalize_obs=True, frame_op="concat"),
    "window": _noise("SAC", {**_CELLS, "seq_len": 3, "bidirectional": True}, action="box"),
    "carried": _noise("PPO", {**_CELLS, "cell_type": "LSTM", "rnn_num_layers": 2, "shared": True}, action="binary"),
    "carried_stack": _noise("A2C", _CELLS | {"conv_hid_layers": [[4, 3, 2]]}, "mixed", "box", frame_op="stack"),
    "noisy_atoms": _noise("Rainbow", None, masked=True),
    "held_noise": _noise({"name": "TQC", "use_sde": True}, None, action="box"),
    "strides": _noise("Stride", None, action="multi", masked=True),
    "real_strides": _noise("Stride", None, "mixed", "grid"),
    "renorm": _noise("CrossQ", {"batch_renorm": True, "layer_norm": True}, "offset", "box"),
}


@torch.no_grad()
def training_trace(agent, width=7, steps=10):
    """For each step of `width` envs: observations, masks, episode starts, and what training's actor does greedily."""
    layout, actor = agent.spaces.observations, agent.new_actor(width)
    envs = [Noise(**agent.spec.env.kwargs) for _ in range(width)]
    states, first, trace = [env.reset(seed=seed) for seed, env in enumerate(envs)], np.ones(width, bool), []
    for _ in range(steps):
        frames = np.zeros((1, width, layout.frame_size), layout.dtype)
        for state, frame in zip(states, frames[0], strict=True):
            agent.spaces.write(state[0], state[1].get("action_mask"), frame)
        actions = agent.spaces.actions.to_env(agent.algorithm.greedy(actor.outputs(frames, first[None]))[0].numpy())
        trace.append(
            ([state[0] for state in states], [state[1].get("action_mask") for state in states], first, actions)
        )
        results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        first = np.array([result[2] for result in results])
        states = [
            env.reset() if over else (obs, info) for env, (obs, _, over, _, info) in zip(envs, results, strict=True)
        ]
    return trace


def batched(items):
    if isinstance(items[0], dict):
        return {key: batched([item[key] for item in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return tuple(batched(parts) for parts in zip(*items, strict=True))
    return None if items[0] is None else np.stack(items)
