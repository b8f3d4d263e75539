"""The export to C, built by the real compilers."""

import ctypes
import json
import shutil
import subprocess

import gymnasium as gym
import module_kit
import numpy as np
import pytest
import torch
from known_envs import Sampler
from policy_kit import CASES, command, save_policy, scrambled_agent, spec_for, training_trace
from pydash import get

import lab
from lab.core.errors import SpecError

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wshadow", "-Wmissing-prototypes", "-pedantic", "-Werror", "-fPIC"]
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
pytestmark = pytest.mark.skipif(not COMPILERS, reason="needs a C compiler")
WITH_C_FORMS = [
    *module_kit.BATCHED,
    "dropout",
    "dropping transformer",
    "custom gradient",
    "plain tensor",
    "spectral norm",
]


def built(file):
    for compiler in COMPILERS:
        subprocess.run([compiler, *STRICT, "-O1", "-shared", file, "-o", f"{file}.so", "-lm"], check=True)
    act = ctypes.CDLL(f"{file}.so").policy_act
    return lambda *arrays: act(*(None if x is None else x.ctypes.data_as(ctypes.c_void_p) for x in arrays))


def require_the_actions_of_training(tmp_path, raw):
    agent = scrambled_agent(raw)
    file = lab.export(save_policy(agent, tmp_path / "policy.pt"), format="c")
    act, about = built(file), json.loads(file.with_suffix(".json").read_text("utf-8"))
    paths = [entry["path"] for entry in about["inputs"] if "path" in entry]
    states = np.zeros((3, sum(entry["shape"][-1] for entry in about["inputs"] if entry["name"] == "state")), np.float32)
    for observations, masks, first, expected in training_trace(agent, width=3, steps=8):
        states[first] = 0
        for seen, mask, state, wanted in zip(observations, masks, states, expected, strict=True):
            flat = np.hstack([np.ravel(get(seen, path) if path else seen) for path in paths]).astype(np.float32)
            action = np.full(np.size(wanted), np.nan, np.float32)
            act(flat, None if mask is None else np.hstack(mask).astype(np.uint8), state if state.size else None, action)
            np.testing.assert_allclose(action, np.ravel(wanted), atol=2e-4)
    return file


@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_training_does(tmp_path, case):
    assert "alloc(" not in require_the_actions_of_training(tmp_path, CASES[case]).read_text("utf-8")


@pytest.mark.parametrize("module", WITH_C_FORMS)
def test_it_covers_a_users_modules(tmp_path, module):
    torch.manual_seed(0)
    net = {"type": "Around", "modules": [module]}
    stacked = {"frame_op": "stack", "frame_op_len": module_kit.T}
    require_the_actions_of_training(tmp_path, spec_for("PPO", net, kwargs={"action": "box"}, **stacked))


def test_what_has_no_c_form_is_refused_by_name(tmp_path):
    raw = spec_for("PPO", {"type": "Around", "modules": ["sorting"]}, frame_op="stack", frame_op_len=module_kit.T)
    with pytest.raises(SpecError, match=r"cannot be written as C.*sort.*onnx"):
        lab.export(save_policy(scrambled_agent(raw), tmp_path / "policy.pt"), format="c")


def test_it_says_its_size_and_time_and_keeps_names_out_of_the_code(tmp_path, capsys):
    key = '*/ #error "hostile" \\\n??/'
    env = {"name": lambda: Sampler(gym.spaces.Dict({key: gym.spaces.Box(0, 1, (2,))}))}
    spec = {
        "name": "*/ #error",
        "agent": {"algorithm": "PPO"},
        "env": env | {"max_frame": 8},
        "meta": {"max_session": 1, "notes": key, "eval": {"episodes": 0}},
    }
    status, out, _ = command(capsys, lab.run(spec, data_dir=tmp_path).path, "export", "--format", "c")
    assert status == 0 and "bytes of constants" in out[0] and "microseconds" in out[1]
    built(out[-1])(np.zeros(2, np.float32), None, None, action := np.full(1, -1, np.float32))
    assert action[0] in (0, 1)


def test_a_reading_that_no_float_holds_is_refused(tmp_path):
    def trained(middle):
        env = {"name": lambda: Sampler(gym.spaces.Box(middle - 20, middle + 20, (2,), np.float64)), "max_frame": 200}
        return lab.run({"agent": {"algorithm": "Reinforce"}, "env": env, "meta": {"max_session": 1}}, data_dir=tmp_path)

    assert built(lab.export(trained(5000), format="c"))
    with pytest.raises(SpecError, match="needs more digits than a float has"):
        lab.export(trained(1.7e9), format="c")


@pytest.mark.posix
def test_it_is_timed_by_a_compiler_whose_path_is_relative_and_has_a_space(tmp_path, monkeypatch):
    (tmp_path / "my cc").write_text(f'#!/bin/sh\nexec {COMPILERS[0]} "$@"\n')
    (tmp_path / "my cc").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "./my cc")
    file = lab.export(save_policy(scrambled_agent(spec_for()), tmp_path / "policy.pt"), format="c")
    assert json.loads(file.with_suffix(".json").read_text("utf-8"))["footprint"]["seconds"]
