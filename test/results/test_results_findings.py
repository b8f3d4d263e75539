"""Each finding, provoked by a small env and real training. Runs that go well have none."""

import gymnasium as gym
import numpy as np
import pytest
from synthetic_runs import Report

import lab
from lab.cli import main
from lab.results.findings import Finding, summarised

pytestmark = pytest.mark.slow


class Choices(gym.Env):
    """Episodes of ten steps. It shows a random sign, and `pay(env, action)` gives the reward."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay, self.steps = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.last = 0
        return self.show(), {}

    def show(self):
        self.sign = int(self.np_random.integers(2))
        return np.array([2 * self.sign - 1], np.float32)

    def step(self, action):
        reward, self.last = float(self.pay(self, action)), action
        self.t, self.steps = self.t + 1, self.steps + 1
        return self.show(), reward, self.t == 10, False, {}


class Lever(Choices):
    action_space = gym.spaces.Box(-1, 1, (1,))


class Endless(Choices):
    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return observation, reward, False, over, info


def matching(env, action):
    return action == env.sign


def trained(tmp_path, pay, algorithm="PPO", env=Choices, frames=6000, sessions=2, net=None, meta=None, **keys):
    algorithm = {"name": algorithm, "gamma": 0.5} | ({"time_horizon": 128} if algorithm == "PPO" else {}) | keys
    spec = {
        "agent": {"algorithm": algorithm, "net": net or {}},
        "env": {"name": env, "kwargs": {"pay": pay}, "max_frame": frames},
        "meta": {"max_session": sessions, "cores": 1} | (meta or {}),
    }
    return lab.run(spec, data_dir=tmp_path)


def messages(run):
    return dict(zip(run.findings["kind"], run.findings["message"], strict=True))


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_healthy_run_has_none_and_logs_what_people_debug_with(tmp_path, algorithm):
    run = trained(tmp_path, matching, algorithm, frames=8000)
    assert run.findings.empty and list(run.findings) == ["trial", "kind", "message"]
    last = run.train.groupby("session").last()
    assert (last["grad_norm"] > 0).all() and last["dormant_units"].between(0, 0.9).all()
    # A reward of 1 a step, at a discount of a half, in episodes of ten steps.
    assert (last["return_seen"] * last["reward_unit"]).tolist() == pytest.approx([1.8, 1.8], abs=0.1)
    assert last["value_estimate"].tolist() == pytest.approx(last["return_seen"].tolist(), rel=0.15)


def test_a_short_rollout_says_nothing_of_the_returns(tmp_path):
    run = trained(tmp_path, matching, "SARSA", frames=2000, training_frequency=1)
    assert run.train["q"].notna().any() and run.train.filter(["return_seen"]).isna().all(axis=None)


def test_no_reward_is_told_on_the_screen_and_in_the_report(tmp_path, capsys):
    run = trained(tmp_path, lambda env, action: 0, frames=1000)
    assert list(messages(run)) == ["no_reward"]
    assert main([str(run.path), "report"]) == 0
    assert "No reward: Every return in 1,000 frames was 0" in capsys.readouterr().out
    assert Report(run.path / "report.html").table("Finding")[0]["Finding"] == "no reward"
    page = (run.path / "report.html").read_text("utf-8")
    assert 'href="#finding-no_reward"' in page and '<div id="finding-no_reward"><p>Every episode had a' in page


def test_rewards_that_are_noise(tmp_path):
    found = messages(trained(tmp_path, lambda env, action: env.np_random.normal()))
    assert list(found) == ["no_better_than_random", "values_explain_nothing"]


def test_collapse(tmp_path):
    def turning(env, action):  # the last stretch of training is on a task that it has no time to learn
        return (action == env.sign) == (env.steps < 4500)

    found = messages(
        trained(tmp_path, turning, net={"lr_scheduler_spec": {"name": "LinearToZero"}}, meta={"eval": {"episodes": 0}})
    )
    assert "reached 10" in found["collapse"] or "reached 9.9" in found["collapse"]


def test_still_rising(tmp_path):
    run = trained(
        tmp_path,
        lambda env, action: -abs(action[0] - 0.9),
        env=Lever,
        net={"optim_spec": {"lr": 4.5e-5}},
        frames=10_000,
        sessions=4,
    )
    assert "env.max_frame=20000" in messages(run)["still_rising"]


def test_greedy_gap(tmp_path):
    assert "greedy_gap" in messages(trained(tmp_path, lambda env, action: action != env.last, env=Blind))


class Blind(Choices):
    def show(self):
        return 0 * super().show()


def test_entropy_gone_early(tmp_path):
    def lure(env, action):  # a whole episode without the easy reward would pay far more
        env.patient = (env.t == 0 or env.patient) and not action
        return action + 100 * (env.t == 9 and env.patient)

    found = messages(
        trained(tmp_path, lure, net={"optim_spec": {"lr": 0.01}}, meta={"reference_scores": {"Choices": [0, 100]}})
    )
    assert "entropy_coef_spec" in found["entropy_collapse"]


def test_values_diverge(tmp_path):
    net = {"optim_spec": {"lr": 0.01}}
    assert "values_diverge" in messages(trained(tmp_path, matching, "VanillaDQN", Endless, net=net, gamma=1.0))


def test_actions_at_bounds(tmp_path):
    run = trained(
        tmp_path,
        lambda env, action: -abs(action[0]),
        "DDPG",
        Lever,
        2500,
        net={"optim_spec": {"lr": 0.3}},
        explore_var_spec=0.001,
    )
    assert {"no_better_than_random", "actions_at_bounds"} <= messages(run).keys()


def test_seeds_that_split(tmp_path):
    def rare(env, action):  # it pays only from when an episode has been played without a fault
        env.faults = (env.t > 0 and env.faults) + (action != env.sign)
        env.open = getattr(env, "open", False) or (env.t == 9 and not env.faults)
        return env.open * (action == env.sign)

    found = messages(trained(tmp_path, rare, sessions=6, frames=8000, meta={"eval": {"episodes": 0}}))
    assert "ended near" in found["seeds_split"]


def test_trials_share_a_line_only_if_they_get_the_same_advice():
    advice = ["a higher lr, which is 1e-07", "a lower lr, which is 0.3", "a higher lr, which is 2e-06"]
    findings = [Finding(at, "no_better_than_random", f"It scores {at}. Try {x}.") for at, x in enumerate(advice)]
    assert summarised(findings, {0: "slow", 1: "wild", 2: "a, b"}, 5) == [
        "No better than random (slow): It scores 0. Try a higher lr, which is 1e-07. Likewise: (a, b).",
        "No better than random (wild): It scores 1. Try a lower lr, which is 0.3.",
    ]
