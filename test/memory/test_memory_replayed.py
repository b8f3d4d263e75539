"""What is replayed is in today's units, and remembers the policy that acted."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from group_kit import RAW, advance, assert_close, counter, hasty, start, weights

import lab
from lab.memory.prioritized import SumTree
from lab.spec.resolve import resolve
from lab.store.checkpoints import Checkpoints
from lab.store.migrations import upgrade_checkpoint
from lab.store.records import read_json
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup
from lab.train.hogwild import join_model, share_model

REWARDS, GAMMA = np.array([10, -5, 20]), 0.5
RELEASED = Path(__file__).parents[1] / "released" / "format_1"
OWN = {"imports": [str(RELEASED / "examples" / "recent_replay.py")]}
SMALL = {"hid_layers": [4]}


def normalising(algorithm, clip=2, **agent):
    """After 30 steps, and the second session has come to have a much larger spread."""
    env = counter(rewards=REWARDS.tolist()) | {"normalize_obs": False, "normalize_reward": True, "clip_reward": clip}
    group = advance(start(hasty(algorithm) | {"gamma": GAMMA}, env, meta=OWN, net=SMALL, **agent), 30)
    group.agent.rewards.moments.variance[1] = 100**2
    return group, np.clip(REWARDS / np.array([[np.std([10, 0, 20])], [100]]), -clip, clip)


def sums(scaled, steps):
    return np.array(
        [[sum(row[t : t + steps] * GAMMA ** np.arange(len(row[t : t + steps]))) for t in range(3)] for row in scaled]
    )


def assert_rewards(batch, expected):
    assert len(batch.obs.unique()) == 3
    assert_close(batch.reward, np.take_along_axis(expected, batch.obs[..., 0].long().numpy(), 1))


@pytest.mark.parametrize(
    ("memory", "steps"),
    [
        ("Replay", 1),
        ({"name": "Replay", "n_step": 2}, 2),
        ({"name": "PrioritizedReplay", "n_step": 3}, 3),
        ("RecentReplay", 1),
    ],
)
def test_each_replayed_reward_is_scaled_and_clipped_by_its_sessions_present_spread(memory, steps):
    group, scaled = normalising("DQN", memory=memory)
    algorithm = group.agent.algorithm
    assert_rewards(algorithm.memory.sample(algorithm.random), sums(scaled, steps))


@pytest.mark.parametrize("clip", [2, 10])
@pytest.mark.parametrize("name", ["SIL", "PPOSIL"])
def test_self_imitation_replays_returns_of_rewards_scaled_now(name, clip):
    group, scaled = normalising(name, clip)
    algorithm = group.agent.algorithm
    assert_rewards(algorithm.replay.sample(algorithm.random), sums(scaled, 3))
    rollout = algorithm.memory.ring
    assert_close(rollout.read("reward", rollout.latest_rows(1))[0], scaled[0, 2:])  # scaled once, as it came


def test_acer_reads_rollouts_and_sequences_at_one_scale():
    group, scaled = normalising("ACER")
    memory = group.agent.algorithm.memory
    for rollout in (memory.latest(), memory.sample_sequences(group.agent.algorithm.random)[0]):
        assert_rewards(rollout.steps, scaled)


def test_scaled_replay_keeps_sessions_apart():
    env = {"normalize_reward": True, "clip_reward": 1}
    lab.testing.check_isolation({"algorithm": "SIL"}, env, frames=64)


def test_a_released_replay_goes_on_from_the_values_that_it_had():
    folder = RELEASED / "normalised_rewards"
    spec, saved = resolve(read_json(folder / "spec.json")), Checkpoints(folder / "t0", 0).load(pytest.fail)
    stored = saved["group"]["agent"]["algorithm"]["memory"]["ring"]["columns"]["reward"]["__array__"].clone()
    agent = SessionGroup(spec, spaces_of(spec), [0]).agent
    agent.load_state_dict(upgrade_checkpoint(saved, spec, agent.spaces)["group"]["agent"])
    assert_close(agent.algorithm.memory.ring.scaled_rewards(np.arange(len(stored))[None])[0], stored)


def test_a_users_memory_from_a_released_checkpoint_is_not_scaled_twice():
    group, _ = normalising("DQN", memory="RecentReplay")
    stored = copy.deepcopy(group.state_dict())
    stored["agent"]["actor"]["frames"] = {"__array__": torch.zeros(2, 1, 1, 1)}
    stored["agent"]["algorithm"]["metrics"] = {"totals": {}}
    moments = stored["agent"]["rewards"]["moments"]
    moments |= {name: {"__array__": moments[name]} for name in ("mean", "variance")} | {"count": 30}
    stored |= {"sessions": [], "changed": [], "envs": {"copies": []}}
    state = upgrade_checkpoint({"format_version": 1, "group": stored}, group.spec, group.spaces)
    group.agent.load_state_dict(state["group"]["agent"])
    algorithm = group.agent.algorithm
    assert_rewards(algorithm.memory.sample(algorithm.random), np.stack([REWARDS] * 2))
    assert np.abs(advance(group, 3).agent.algorithm.memory.columns[2][:, 30:33]).max() <= 2


@pytest.mark.parametrize("mode", ["shared", "synced"])
@pytest.mark.parametrize(
    ("name", "env", "net"),
    [
        ("PPO", "CartPole-v1", SMALL),
        ("PPO", "Pendulum-v1", {"type": "RecurrentNet", "shared": True}),
        ("PPOSIL", "CartPole-v1", SMALL),
        ("ACER", "CartPole-v1", SMALL),
    ],
)
def test_old_log_probabilities_are_those_of_the_weights_that_acted(name, env, net, mode):
    def worker():
        return start(hasty(name), {"name": env, "num_envs": 2} | RAW, [0], {"distributed": mode}, net=net)

    acted, used = [], []

    def watched(group):
        algorithm, act = group.agent.algorithm, group.agent.algorithm.act

        def noting(outputs, random):
            policy, action = algorithm.actions.distribution(outputs), act(outputs, random)
            acted.append(policy.log_probs if name == "ACER" else policy.log_prob(action))
            return action

        join_model(group.agent, model, mode)
        algorithm.act = noting
        algorithm.optimize = lambda _, batch, *rest: used.append(rest[0] if rest else getattr(batch, "log_prob", None))
        return group

    model = share_model((group := worker()).agent)
    watched(group)
    for step in range(group.agent.algorithm.horizon):
        model[0][0].add_(0.1 * torch.randn(model[0][0].shape, generator=torch.Generator().manual_seed(step)))
        if step == 2:  # a resume takes up the common weights in the middle of a rollout
            saved, group = copy.deepcopy(group.state_dict()), worker()
            group.start(saved)
            watched(group)
        advance(group, 1)
    expected = torch.stack(acted, 2).flatten(1, 2)
    if name == "ACER":
        assert torch.equal(used[0], expected)
    else:  # shuffled into two minibatches
        assert torch.equal(torch.cat(used[:2], 1).sort().values, expected.sort().values)


def test_a3c_workers_act_with_their_own_copy_by_default():
    assert resolve({"agent": {"algorithm": "A3C"}, "env": {"name": "any"}}).meta.distributed == "synced"


def test_a_prioritised_checkpoint_is_in_proportion_to_what_it_holds(tmp_path):
    def started():
        return start(hasty("DQN"), memory={"name": "PrioritizedReplay", "max_size": 10**7}, net=SMALL)

    group, checkpoints = advance(started(), 40), Checkpoints(tmp_path, 0)
    checkpoints.save(40, {"group": group.state_dict()})
    assert checkpoints.paths()[0].stat().st_size < 150_000  # the whole tree is 171 MB
    (resumed := started()).start(checkpoints.load(pytest.fail)["group"])
    assert torch.equal(weights(advance(resumed, 20)), weights(advance(group, 20)))


@pytest.mark.parametrize("held", [0, 1, 16, 17, 257, 5000])
def test_a_sum_tree_comes_back_whole(held):
    tree, fresh = SumTree(2, 5000), SumTree(2, 5000)
    tree.set(np.arange(held)[None], 1 + np.random.default_rng(0).random((2, held)))
    fresh.load_state_dict(tree.state_dict())
    assert all(map(np.array_equal, fresh.levels, tree.levels))
