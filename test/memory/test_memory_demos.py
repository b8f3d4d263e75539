"""Demonstrations: recording them, reading them, and learning from them."""

import json

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, counter, hasty, raw_spec, sampler, start, weights
from gymnasium.spaces import Box, Dict, Discrete
from policy_kit import CASES, command, save_policy, scrambled_agent

import lab
from lab.memory.datasets import read_dataset
from lab.spec.resolve import resolve
from lab.train.checks import check

STEPS = {
    "observations": np.float32([[100], [101], [102], [110], [111]]),
    "next_observations": np.float32([[101], [102], [103], [111], [112]]),
    "actions": np.array([0, 1, 0, 1, 1]),
    "rewards": np.array([1.0, 2, 4, 8, 16]),
    "terminals": np.array([0, 0, 0, 0, 1]),
}
"""Two episodes, the first of which is cut short without saying so."""


@pytest.fixture
def saved(tmp_path):
    def save(steps=STEPS, **changes):
        np.savez(tmp_path / "demos.npz", **{key: x for key, x in (steps | changes).items() if x is not None})
        return str(tmp_path / "demos.npz")

    return save


def batches_of(group, steps):
    seen, algorithm = [], group.agent.algorithm
    train = algorithm.train
    algorithm.train = lambda batch: seen.append(batch) or train(batch)
    advance(group, steps)
    return seen


def test_offline_learning_reads_sums_and_stacks_within_episodes_and_counts_samples_as_frames(saved):
    env = counter() | {"reward_scale": 2, "frame_op": "concat", "frame_op_len": 2}
    algorithm, memory = {"name": "DQN", "gamma": 0.5, "demo_share": 1}, {"n_step": 2, "batch_size": 200}
    group = start(algorithm, env, demos=saved(), memory=memory)
    batch = batches_of(group, 3)[-1]
    found = torch.cat([batch.obs, batch.next_obs, batch.reward[..., None], batch.discount[..., None]], -1)
    assert set(map(tuple, found[1].tolist())) == {
        *((100, 100, 101, 102, 4, 0.25), (100, 101, 102, 103, 8, 0.25), (101, 102, 102, 103, 8, 0.5)),
        *((110, 110, 111, 112, 32, 0), (110, 111, 111, 112, 32, 0)),
    }
    assert (group.frame, group.envs.steps) == (600, 0) and not torch.equal(*batch.obs)


def test_a_share_of_each_batch_is_demonstrations_whose_errors_set_no_priorities(saved):
    memory = {"name": "PrioritizedReplay", "batch_size": 20}
    group = start(hasty({"name": "DQN", "demo_share": 0.25}), counter(), demos=saved(), memory=memory)
    batch = batches_of(group, 20)[-1]
    assert (batch.obs[:, :15] < 3).all() and (batch.obs[:, 15:] >= 100).all() and batch.obs.shape[1] == 20
    assert (batch.weight[:, 15:] == 1).all() and group.agent.algorithm.memory.sampled.shape == (2, 15)


def test_actions_come_in_the_agents_units_and_observations_are_normalised_by_the_data(saved):
    actions = Dict(gear=Discrete(3, start=-1), push=Box(np.float32([0, -2]), np.float32([1, 6])))
    steps = {
        "observations": np.float32([[0, 0, 0], [2, 4, 8]]),
        "actions.gear": [-1, 1],
        "actions.push": [[0, 6], [0.75, 0]],
    }
    group = advance(start("BC", sampler(actions=actions, normalize_obs=True), demos=saved(steps)), 1)
    assert_close(group.agent.memories[0].demos.steps.action, [[0, -1, 1], [2, 0.5, -0.5]])
    assert_close(torch.cat([group.agent.observer.mean, group.agent.observer.std], 1)[:, :, 0], [[[1, 2, 4]] * 2] * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((5, 2))}, r"observation has shape \(5, 2\), but its space has shape \(1,\)"),
        ({"actions": np.array([0, 1, 2, 0, 0])}, r"action 2 is \[2\], and the env's run from \[0\] to \[1\]"),
        ({"actions": np.full(5, 0.5)}, r"action 0 is \[0.5\]"),
        ({"actions": np.zeros((5, 2))}, r"an action has shape \(2,\)"),
        ({"rewards": np.zeros(4)}, r"rewards has shape \(4,\), and should have a row for each of 5 actions"),
        ({"rewards": np.full(5, np.nan)}, "rewards should hold finite numbers"),
        ({"terminals": None}, "no array 'terminations'"),
        ({"actions": None}, "no array 'actions'"),
        ({"rewards": np.array([{}] * 5)}, "cannot be read .*allow_pickle"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_name(saved, changes, message):
    with pytest.raises(lab.SpecError, match=rf"agent\.demos: .*demos\.npz: .*{message}"):
        check(resolve(raw_spec("DQN", counter(), demos=saved(**changes))), here=True)


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        ("PPO", {}, "PPO cannot learn from demonstrations"),
        ("BC", {"demos": None}, "agent.demos: is required"),
        ("BC", {"demos": "absent.npz"}, "there is no such file"),
        ("BC", {"demos": "mujoco/hopper/expert-v0"}, "The lab downloads nothing|needs the .minari. extra"),
        ("BC", {"memory": "PrioritizedReplay"}, "PrioritizedReplay does not go with"),
        ("BC", {"meta": {"overlap": True}}, "meta.overlap: needs training envs"),
        ("BC", {"meta": {"eval": {"episodes": 0}}}, "no other score than evaluation"),
        ({"name": "DQN", "demo_share": 0.001}, {}, "gives 0 of a batch of 64"),
    ],
)
def test_specs_that_cannot_use_them_are_refused(saved, algorithm, changes, message, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(lab.SpecError, match=message):
        check(resolve(raw_spec(algorithm, counter(), **{"demos": saved()} | changes)), here=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixed", "window"])
def test_both_formats_hold_the_episodes_that_were_played(case, tmp_path, capsys):
    minari = pytest.importorskip("minari")
    agent, found = scrambled_agent(CASES[case]), []
    policy = save_policy(agent, tmp_path / "policy.pt")
    for words in ([], ["--format", "npz"]):
        status, out, _ = command(capsys, policy, "record", "--episodes", 5, *words)
        assert status == 0
        found.append(read_dataset(out[-1], agent.spaces, rewarded=True))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    steps, played = found[0], json.loads((tmp_path / "record/policy.json").read_text("utf-8"))["episodes"]
    dataset = minari.MinariDataset(tmp_path / "record/policy/data")
    assert [len(episode) for episode in dataset] == [episode["length"] for episode in played]
    assert steps.first.sum() == steps.terminated.sum() == 5
    actor = agent.new_actor(1)
    with torch.no_grad():
        for obs, first, action in zip(steps.obs, steps.first, steps.action, strict=True):
            assert_close(agent.algorithm.greedy(actor.outputs(obs[None, None], np.array([[first]])))[0, 0], action)


@pytest.mark.slow
def test_cloning_runs_resumes_outlives_its_data_and_warm_starts_ppo(saved, tmp_path):
    obs = np.random.default_rng(0).normal(0, 0.1, (500, 4)).astype(np.float32)
    demos = saved({"observations": obs, "actions": obs[:, 2] + obs[:, 3] > 0})
    meta = {"max_session": 2, "eval": {"episodes": 2, "frequency": 10_000}, "random_baseline": False}
    spec = raw_spec("BC", {"name": "CartPole-v1", "max_frame": 20_000, "normalize_obs": True}, meta, demos=demos)
    stopped = lab.run(spec, data_dir=tmp_path, callback=lambda report: report.frame < 5000)
    kept = (tmp_path / "demos.npz").read_bytes()
    saved({"observations": obs, "actions": obs[:, 2] > 0})
    with pytest.raises(lab.SpecError, match=r"demos\.npz, and the data has changed since"):
        lab.resume(stopped.path)
    (moved := tmp_path / "moved.npz").write_bytes(kept)
    run = lab.resume(stopped.path, {"agent.demos": str(moved)})
    assert run.train.opt_step.max() == 157 and run.summary.score[0] > 400 and (run.path / "report.html").exists()
    moved.unlink()
    assert lab.load_policy(run.path).act(np.float32([0, 0, 0.1, 0.1])) == 1
    warm = raw_spec(
        "PPO", {"name": "CartPole-v1", "max_frame": 1024, "normalize_obs": True}, meta | {"init_from": str(run.path)}
    )
    with pytest.warns(lab.SpecWarning, match="has no critic that fits"):
        assert lab.run(warm, data_dir=tmp_path).summary.score[0] > 300


def test_each_session_draws_its_own_samples_in_any_company(saved):
    groups = [advance(start("BC", counter(), rows, demos=saved()), 3) for rows in ([0, 1], [1])]
    assert_close(weights(groups[0])[1:], weights(groups[1]))


def test_cloning_finds_an_episodes_end_from_the_next_observations(saved):
    steps = start("BC", counter(), demos=saved()).agent.memories[0].demos.steps
    assert steps.first.tolist() == [True, False, False, True, False]


def test_dones_at_the_envs_time_limit_are_not_terminations(saved):
    demos = saved({"obs": np.arange(5.0), "acts": [0] * 5, "rews": [1] * 5, "dones": [0, 0, 1, 0, 1]})
    steps = start(
        {"name": "DQN", "demo_share": 1}, counter() | {"max_t": 3}, demos=demos
    ).agent.algorithm.memory.demos.steps
    assert steps.obs.ravel().tolist() == [0, 1, 3, 4] and steps.terminated.tolist() == [False, False, False, True]


def test_steps_in_no_order_cannot_be_stacked_or_summed(saved):
    demos = saved({name: values[::-1] for name, values in STEPS.items()})
    with pytest.warns(lab.SpecWarning, match="n_step: has little effect"):
        check(resolve(raw_spec("DQN", counter(), demos=demos, memory={"n_step": 3})), here=True)
    with pytest.raises(lab.SpecError, match="needs whole episodes"):
        check(resolve(raw_spec("BC", counter() | {"frame_op": "concat", "frame_op_len": 2}, demos=demos)), here=True)


def test_an_action_that_its_mask_forbids_is_refused(saved):
    steps = {"observations": np.zeros((2, 4)), "actions": [1, 4], "action_masks": [[0, 1, 0, 0, 0]] * 2}
    env = {"name": "policy_kit:Noise", "kwargs": {"masked": True}}
    with pytest.raises(lab.SpecError, match="action 1 is one that its own mask forbids"):
        check(resolve(raw_spec("BC", env, demos=saved(steps))), here=True)


def test_paths_in_a_search_start_from_the_specs_folder(saved, tmp_path):
    raw = raw_spec("BC", counter(), demos="demos.npz") | {
        "search": {"agent": {"demos__choice": ["demos.npz", "an/id-v0"]}}
    }
    path, spec = saved(), resolve(raw, folder=tmp_path)
    assert (spec.demos, spec.search["agent"]["demos__choice"]) == (path, [path, "an/id-v0"])


@pytest.mark.parametrize("layout", ["interleaved", "by_step_and_env"])
def test_each_cost_stays_with_its_step_when_the_steps_are_put_in_order(layout, saved):
    seen = np.float32([[0.1, 0.5], [0.2, 0.6], [0.3, 0.7]])[..., None]  # [step, env, 1]
    steps = {"observations": seen, "next_observations": seen + 0.1, "costs": 10 * seen}
    steps |= {name: np.zeros((3, 2)) for name in ("actions", "rewards", "terminals")}
    if layout == "interleaved":
        steps = {name: x.reshape(6, *x.shape[2:]) for name, x in steps.items()} | {"episode": np.tile([0, 1], 3)}
    env = {"name": "limited_envs:Offers", "constraints": {"cost": 3}}
    demos = start("DQN", env, demos=saved(steps)).agent.algorithm.memory.demos
    assert_close(demos.steps.obs[:, 0], [0.1, 0.2, 0.3, 0.5, 0.6, 0.7])
    assert_close(demos.costs, 10 * demos.steps.obs)
