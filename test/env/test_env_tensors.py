"""Envs that take and give tensors train as they are, and on a GPU no step of theirs reaches the host."""

import copy
import math

import numpy as np
import pretend_gpu
import pytest
import torch
from group_kit import RAW, advance, finish, hasty, raw_spec, reports, weights
from pretend_gpu import with_pretend_gpu

import lab
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

POINTS = {"name": "tensor_envs:Points", "num_envs": 4, "log_info": {"cost": "sum", "log.distance": "last"}}
SIMULATOR = {"name": "tensor_envs:Simulator", "num_envs": 4}


def started(env, algorithm="PPO", saved=None, sessions=(0, 1), compiled=True, **settings):
    spec = resolve(raw_spec(hasty(algorithm), {"max_frame": 400} | env))
    group = SessionGroup(spec, spaces_of(spec), sessions, compiled=compiled, **settings)
    group.start(saved)
    return group


@pytest.mark.parametrize("compiled", [True, False])
def test_each_step_has_its_reward_its_kind_of_end_and_its_groups(compiled):
    group = advance(started(POINTS | RAW, {"name": "PPO", "time_horizon": 64}, compiled=compiled), 30)
    ring = group.agent.algorithm.memory.ring
    steps = ring.transitions(ring.latest_rows(30))
    going_on, age = ~(steps.terminated | steps.truncated), steps.obs[..., 2] * 6
    moved = steps.obs[..., 3:] + 0.3 * steps.action.clamp(-1, 1)
    torch.testing.assert_close(steps.next_obs[..., 3:][going_on], moved[going_on])
    torch.testing.assert_close(steps.reward, 2 - moved.norm(dim=-1))
    assert torch.equal(steps.truncated, age.round() == 5) and steps.terminated.any()
    assert torch.equal(steps.terminated, (moved.norm(dim=-1) > 1.6) & ~steps.truncated)
    assert [net.reader.inputs.size for net in group.agent.nets.built] == [2, 3]
    events = finish(group)
    for row in (reports(events, "train")[0].values, reports(events, "eval")[-1].values):
        assert row["info.cost"] == pytest.approx(row["length"]) and 0 < row["info.log.distance"] < 2


def test_a_session_is_alone_with_its_random_numbers_and_resumes_exactly():
    whole, saved = advance(started(POINTS), 40), copy.deepcopy(advance(started(POINTS), 13).state_dict())
    resumed = advance(started(POINTS, saved=saved), 27)
    assert torch.equal(weights(resumed), weights(whole)) and not resumed.envs.inexact
    assert torch.equal(weights(advance(started(POINTS, sessions=[1]), 40))[0], weights(whole)[1])


@pytest.mark.parametrize("env", [SIMULATOR, POINTS | {"name": "tensor_envs:Lazy"}])
def test_a_hidden_state_is_found_at_a_resume(env):
    saved = copy.deepcopy((group := advance(started(env, sessions=[0]), 13)).state_dict())
    group.envs.close()
    resumed = started(env, saved=saved, sessions=[0])
    assert resumed.envs.inexact and resumed.envs.first.all()
    advance(resumed, 9).envs.close()


@pytest.mark.slow
@pytest.mark.parametrize("env", [POINTS, SIMULATOR])
def test_it_is_learned_evaluated_and_played_even_if_a_process_holds_only_one(env, tmp_path):
    spec = raw_spec(
        {"name": "PPO", "time_horizon": 16}, env | {"num_envs": 32, "max_frame": 20_000}, {"max_session": 2}
    )
    run = lab.run(spec, data_dir=tmp_path)
    assert (run.status, run.errors) == ("done", []) and (run.summary.score > 9.5).all()
    action = lab.load_policy(run.path).act({"policy": np.array([1, -1], np.float32)})
    assert action[0] < -0.3 < 0.3 < action[1]


@pytest.mark.slow
@with_pretend_gpu
def test_on_a_gpu_the_host_waits_for_no_step_and_gets_no_frame(monkeypatch):
    monkeypatch.setattr("lab.train.rounds.MOMENT", 1000)
    card, ppo = pretend_gpu.card, {"name": "PPO", "time_horizon": 32, "minibatch_size": 64}
    group = started(POINTS | {"kwargs": {"device": "pretend"}, "normalize_obs": True}, ppo, device=card.device)
    advance(group, 64).rounds.pace, group.due = 32, math.inf
    frames, waits = group.envs.pool.frames.copy(), card.waits
    with torch.no_grad():
        group.step(96 * 4)
    assert group.frame == 96 * 4 and card.waits - waits < 16 and np.array_equal(frames, group.envs.pool.frames)
    on_cpu = advance(started(POINTS | {"normalize_obs": True}, ppo), 96)
    torch.testing.assert_close(weights(group).cpu(), weights(on_cpu), atol=1e-3, rtol=0)
    np.testing.assert_allclose(group.sessions[0].unlogged["info.cost"], on_cpu.sessions[0].unlogged["info.cost"])
