"""Each algorithm's fast path beside its plain one."""

import copy

import numpy as np
import pytest
import torch
from group_kit import DISCRETE, advance, hasty, raw_spec, sampler, weights
from gymnasium.spaces import Box, Dict, MultiDiscrete

import lab
from lab.compile.assembly import Assembly
from lab.env.array import ArrayAdapter
from lab.env.classic import Pendulum
from lab.env.pool import EnvSetup, Pool
from lab.spec.resolve import resolve
from lab.train.checks import check, spaces_of
from lab.train.group import SessionGroup

pytestmark = pytest.mark.filterwarnings("error:meta.compile")
FALL = {"start_val": 0.3, "end_val": 0.1}
CONV = {"type": "ConvNet", "conv_hid_layers": [[4, 3, 2, 1], [5, 2, 1, 0, 2]], "fc_hid_layers": [8]}
MIXED = {
    "observations": Dict({"a": Box(0, 255, (6, 7, 3), np.uint8), "b": Box(-1, 1, (2,))}),
    "actions": MultiDiscrete([2, 3]),
}
CASES = {
    **{name: (name, "CartPole-v1", {}) for name in DISCRETE if name != "CrossQ"},
    **{
        f"{name} on a Box": (name, "Pendulum-v1", {})
        for name in ("PPO", "A2C", "SAC", "TD3", "DDPG", "CrossQ", "TD3BC", "Stride")
    },
    "TQC": ({"name": "TQC", "use_sde": True, "reset_frequency": 30}, "Pendulum-v1", {}),
    "ensemble": ({"name": "SAC", "num_critics": 3, "critic_subset": 2, "critic_dropout": 0.1}, "Pendulum-v1", {}),
    "early stop": (
        {"name": "PPO", "use_sde": True, "target_kl": 1e-7},
        "Pendulum-v1",
        {"net": {"clip_together": True}},
    ),
    "CrossQ": ("CrossQ", "Acrobot-v1", {}),
    "mixed actions": ("Stride", sampler(actions=Dict(n=MultiDiscrete([2, 3]), x=Box(0, 5, (2,)))), {}),
    "Stride under a mask": ({"name": "Stride", "temperature": 5}, "Taxi-v4", {}),
    "schedules, uneven minibatches": (
        {"name": "PPO", "clip_eps_spec": FALL, "minibatch_size": 7, "normalize_v_targets": True},
        {"name": "Acrobot-v1", "normalize_obs": True, "max_frame": 200, "frame_op": "concat", "frame_op_len": 2},
        {"net": {"lr_scheduler_spec": {"name": "LinearToZero"}, "layer_norm": True}},
    ),
    "recurrent": ("PPO", "CartPole-v1", {"net": {"type": "RecurrentNet", "rnn_hidden_size": 8}}),
    "priorities": ("DDQN", "MountainCar-v0", {"memory": {"name": "PrioritizedReplay", "n_step": 3, "max_size": 30}}),
    "masks": ("DQN", "Taxi-v4", {"net": {"type": "DuelingMLPNet"}}),
    "small images": ("DQN", "lab.env.catch:Catch", {"net": CONV, "memory": {"batch_size": 17}}),
    "several parts": (
        "PPO",
        {"name": "known_envs:Sampler", "kwargs": MIXED},
        {"net": CONV | {"conv_hid_layers": [[2, 3]]}},
    ),
    "large images": ("PPO", {"name": "lab.env.catch:Catch", "image_downsize": [40, 40]}, {"net": CONV}),
}


def started(case, compiled, saved=None, sessions=(0, 1, 2)):
    algorithm, env, agent = copy.deepcopy(CASES[case])
    agent["net"] = agent.get("net", {}) | {"optim_spec": {"name": "SGD", "lr": 0.003}}
    env = {"num_envs": 3, "max_t": 11} | (env if isinstance(env, dict) else {"name": env})
    spec = resolve(raw_spec(hasty(algorithm), env, **agent))
    group = SessionGroup(spec, spaces_of(spec), sessions, compiled=compiled)
    group.start(saved)
    return group


@pytest.mark.parametrize("case", CASES)
def test_compiled_training_matches_eager_and_resumes_exactly(case):
    eager = started(case, False)
    before, compiled = weights(eager).clone(), advance(started(case, True), 13)
    halfway = copy.deepcopy(compiled.state_dict())
    advance(compiled, 13), advance(eager, 26)
    assert (weights(eager) - before).abs().max() > 1e-4
    torch.testing.assert_close(weights(compiled), weights(eager), atol=2e-5, rtol=0)
    resumed = advance(started(case, True, halfway), 13)
    assert torch.equal(weights(resumed), weights(compiled))
    ours, again, theirs = (group.agent.report([1])[0] for group in (compiled, resumed, eager))
    assert ours == again == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    programs = [found.program for found in compiled.agent.updater.compiler.programs.values()]
    assert len(programs) >= (1 if case == "Reinforce" or "BC" in case else 2)
    assert case == "large images" or all([type(part) for part in one.parts] == [Assembly] for one in programs)


@pytest.mark.parametrize("case", ["PPO", "SAC on a Box", "priorities", "small images", "mixed actions"])
def test_a_compiled_session_learns_the_same_to_the_bit_alone_and_beside_a_diverged_one(case):
    group = started(case, True)
    for net in group.agent.nets.built:
        net.stack.params.view(3, -1)[0] = torch.nan
    with torch.no_grad():
        for _ in range(20):
            group.step()
    assert torch.equal(weights(group)[1], weights(advance(started(case, True, sessions=[1]), 20))[0])


def copies_of(dynamics, compiled, name="Pendulum-v1"):
    spec = resolve(raw_spec("PPO", {"name": name, "max_t": 30}))
    copies = Pool(EnvSetup(ArrayAdapter, lambda: dynamics, spec.env, spaces_of(spec), 5, compiled=compiled), 5)
    copies.reset(range(5), [{}] * 5)
    return copies


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
)
def test_array_envs_compile_to_the_same_steps(name):
    pair = [copies_of(lab.core.registry.components("array_env")[name](), compiled, name) for compiled in (True, False)]
    random, continuous = np.random.default_rng(0), name in ("Pendulum-v1", "MountainCarContinuous-v0")
    for step in range(70):
        action = random.uniform(-1, 1, (5, 1)).astype(np.float32) if continuous else random.integers(2, size=5)
        pair[0].live[1] = pair[1].live[1] = step < 20
        for ours, theirs in zip(*(copies.step(action)[:4] for copies in pair), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert pair[0].adapters[0].programs and not pair[1].adapters[0].programs


class Windy(Pendulum):
    def __init__(self, wind):
        self.wind, self.count, self.gust = wind, 0, 0.0

    def start(self, random):
        self.gust = random.uniform()
        return super().start(random)

    def advance(self, state, action, randoms):
        state[:, 1] += self.wind(self, state, randoms)
        return super().advance(state, action, randoms)


def counting(env, *_):
    env.count += 1
    return 0.01 * env.count


@pytest.mark.parametrize(
    "wind",
    [
        lambda env, state, randoms: np.array([random.normal() for random in randoms]),
        lambda env, state, randoms: 0.1 if state[0, 0] > 0 else -0.1,
        lambda env, state, randoms: env.gust,
        counting,
    ],
)
def test_an_array_env_that_a_program_would_freeze_stays_as_it_is(wind):
    pair, action = [copies_of(Windy(wind), compiled) for compiled in (True, False)], np.ones((5, 1), np.float32)
    for _ in range(70):
        np.testing.assert_allclose(*(copies.step(action)[1] for copies in pair), atol=1e-5)


def plan_of(frames, compile="auto", **agent):
    raw = {"agent": {"algorithm": "DQN", **agent}, "env": {"name": "CartPole-v1", "max_frame": frames}}
    return check(resolve(raw | {"meta": {"compile": compile}}))[1]


def test_auto_compiles_only_a_run_long_enough_to_repay_it():
    assert [plan_of(frames).compiled for frames in (900, 2000)] == [False, True]
    assert plan_of(900, compile=True).compiled
    assert not plan_of(2000, compile=False).compiled


def test_without_a_compiler_it_says_so_and_runs_eagerly(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(lab.SpecWarning, match=r"no C\+\+ compiler: no-such-compiler does not run .* runs eagerly"):
        assert not plan_of(2000).compiled


def test_a_net_that_cannot_be_compiled_says_why():
    net = {"type": "TorchArcNet", "arc": [{"LazyLinear": {"out_features": 8}}, "RReLU"]}
    with pytest.warns(lab.SpecWarning, match="runs once for each session"):
        assert not plan_of(2000, compile=True, net=net).compiled


def test_a_failed_compilation_costs_a_warning_and_changes_no_result(monkeypatch):
    monkeypatch.setattr("lab.compile.compiler.Program.__init__", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="runs eagerly: compiling failed with ZeroDivisionError"):
        fallen_back = advance(started("PPO", True), 17)
    assert {"act", "update"} <= set(fallen_back.agent.updater.uncompiled)
    assert torch.equal(weights(fallen_back), weights(advance(started("PPO", False), 17)))


@pytest.mark.slow
def test_doctor_tries_each_path_and_fails_if_one_does(capsys, monkeypatch):
    from lab.cli import doctor, main

    monkeypatch.setattr(doctor, "TIMED", 5120)
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    monkeypatch.setattr(doctor.Doctor, "search", lambda *_: 1 / 0)  # the tests of packs start Ray
    assert main(["doctor"]) == 1
    lines = capsys.readouterr().out.splitlines()[3:]
    assert [line.split()[0] for line in lines if "GPU, " not in line][:4] == ["ok"] * 4
    assert "frames/s with 1 seed" in lines[2] and lines[-1].startswith("FAILED")
