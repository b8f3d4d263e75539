"""Memories against a naive model that keeps every step whole."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, counter, start
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import Transition
from lab.memory.base import MemorySetup
from lab.memory.prioritized import PrioritizedReplay, SumTree
from lab.memory.replay import BatchOptions, Replay
from lab.memory.returns import ReturnReplay
from lab.memory.rollout import OnPolicyBatchReplay, OnPolicyCrossEntropy, OnPolicyReplay
from lab.memory.sequence import SequenceReplay
from lab.ops.streams import Streams
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations
from lab.spaces.spaces import Spaces

GAMMA, SESSIONS, CPU = 0.5, 2, torch.device("cpu")
SPACES = Spaces(Observations.of(Box(0, np.inf, (1,))), Actions.of(Discrete(10_000)))
seeded = settings(max_examples=30, derandomize=True, database=None, deadline=None)


class Step(NamedTuple):
    obs: list
    action: int
    reward: float
    terminated: bool
    truncated: bool
    next_obs: list
    first: bool

    @property
    def ended(self):
        return self.terminated or self.truncated


class World:
    """Random episodes, in which every frame and action is unique. A lost life terminates without a reset."""

    def __init__(self, seed, envs, history):
        self.random, self.envs, self.history, self.frames = np.random.default_rng(seed), envs, history, 0
        self.lanes = [[] for _ in range(SESSIONS * envs)]
        self.current = [self.reset() for _ in self.lanes]
        self.time = 0

    def setup(self, horizon=1):
        return MemorySetup(SESSIONS, self.envs, SPACES, self.history, GAMMA, horizon, 1000, CPU)

    def frame(self):
        self.frames += 1
        return self.frames

    def reset(self):
        return [self.frame()] * self.history, True

    def step(self):
        for index, (lane, (obs, first)) in enumerate(zip(self.lanes, self.current, strict=True)):
            event = self.random.choice(["on", "over", "cut", "both", "life"], p=[0.6, 0.1, 0.1, 0.1, 0.1])
            flags = (event in ("over", "both", "life"), event in ("cut", "both"))
            action, next_obs = self.time * len(self.lanes) + index, [*obs[1:], self.frame()]
            lane.append(Step(obs, action, float(self.random.integers(-8, 9)), *flags, next_obs, first))
            self.current[index] = (next_obs, False) if event in ("on", "life") else self.reset()
        self.time += 1
        newest = Transition(*map(np.array, zip(*(lane[-1] for lane in self.lanes), strict=True)))
        newest = newest._replace(obs=newest.obs[:, -1:], next_obs=newest.next_obs[:, -1:])
        return Transition(*(values.reshape(SESSIONS, self.envs, *values.shape[1:]) for values in newest))

    def since(self, action, session):
        """The step that took `action`, and all later ones of its env."""
        time, lane = divmod(action, len(self.lanes))
        assert lane // self.envs == session
        return self.lanes[lane][time:]

    def assert_sample(self, sample, session, capacity, reach):
        """Returns the last step of each window."""
        lasts = []
        for obs, action, reward, discount, next_obs in rows_of(sample[:5], session):
            later = self.since(action, session)
            assert len(later) <= capacity
            window = later[: min([reach, *(index + 1 for index, step in enumerate(later) if step.ended)])]
            assert (obs, next_obs) == (window[0].obs, window[-1].next_obs)
            assert reward == pytest.approx(sum(GAMMA**index * step.reward for index, step in enumerate(window)))
            assert discount == (0 if window[-1].terminated else GAMMA ** len(window))
            lasts.append(window[-1])
        return lasts


def rows_of(fields, session):
    return list(zip(*(values[session].tolist() for values in fields), strict=True))


worlds = st.builds(World, st.integers(0, 1000), st.integers(1, 3), st.integers(1, 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
@seeded
@given(worlds, st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_replay_gives_true_windows_of_what_it_still_holds(kind, world, capacity, n_step, use_cer):
    options = kind.Options(max_size=capacity * world.envs, batch_size=8, n_step=n_step, use_cer=use_cer)
    memory, random = kind(options, world.setup()), Streams([0, 1])
    for _ in range(24):
        memory.add(world.step())
        sample = memory.sample(random)
        memory.update_priorities(sample.reward)
        for session in range(SESSIONS):
            world.assert_sample(sample, session, capacity, n_step)
            newest = {lane[-1].action for lane in world.lanes[session * world.envs :][: world.envs]}
            assert not use_cer or set(sample.action[session, -world.envs :].tolist()) == newest


@seeded
@given(worlds, st.integers(1, 9), st.booleans())
def test_self_imitation_stores_the_true_returns_of_finished_episodes(world, capacity, use_cer):
    options = BatchOptions(max_size=capacity * world.envs, batch_size=8, use_cer=use_cer)
    memory, random = ReturnReplay(options, world.setup()), Streams([0, 1])
    for _ in range(24):
        memory.add(world.step())
        sample = memory.sample(random)
        for session in range(SESSIONS):
            lanes = world.lanes[session * world.envs :][: world.envs]
            finished = any(step.ended for lane in lanes for step in lane[-capacity:])
            assert sample.weight[session].tolist() == [finished] * 8
            assert not finished or all(last.ended for last in world.assert_sample(sample, session, capacity, 100))


@seeded
@given(worlds, st.integers(1, 6))
def test_a_rollout_is_each_envs_latest_steps(world, horizon):
    memory = OnPolicyBatchReplay(None, world.setup(horizon))
    for time in range(1, 20):
        memory.add(world.step())
        assert memory.ready() == (time % horizon == 0)
        for rollout in memory.rollouts() if memory.ready() else ():
            expected = [step for lane in world.lanes for step in lane[-horizon:]]
            assert rows_of(rollout.steps, 0) + rows_of(rollout.steps, 1) == expected


@pytest.mark.slow
@seeded
@given(worlds, st.integers(1, 3))
def test_episodic_memory_gives_each_session_its_own_whole_episodes(world, horizon):
    memory = OnPolicyReplay(OnPolicyReplay.Options(max_size=300), world.setup(horizon))
    waiting, open_steps = [[], []], [[] for _ in world.lanes]
    for _ in range(24):
        memory.add(world.step())
        for index, lane in enumerate(world.lanes):
            open_steps[index].append(lane[-1])
            if lane[-1].ended:
                waiting[index // world.envs].append(open_steps[index])
                open_steps[index] = []
        due = [session for session in range(SESSIONS) if len(waiting[session]) >= horizon]
        assert memory.ready() == bool(due)
        rows = [(rollout.steps, row) for rollout in memory.rollouts() for row in range(len(rollout.steps.reward))]
        for session, (steps, row) in zip(due, rows, strict=True):
            assert rows_of(steps, row) == [step for episode in waiting[session] for step in episode]
            waiting[session] = []


@seeded
@given(worlds, st.integers(1, 4), st.integers(0, 6))
def test_replayed_sequences_are_unbroken_and_keep_their_behaviour_policy(world, horizon, spare):
    options = SequenceReplay.Options(max_size=(horizon + spare) * world.envs, batch_size=3)
    setup = MemorySetup(**vars(world.setup(horizon)) | {"spaces": Spaces(SPACES.observations, Actions.of(Discrete(1)))})
    memory, random = SequenceReplay(options, setup), Streams([0, 1])
    for _ in range(24):
        memory.add(world.step())
        if memory.ready():
            memory.record_behaviour(-memory.latest().steps.action.unsqueeze(-1))
            rollout, behaviour = memory.sample_sequences(random)
            assert torch.equal(behaviour[..., 0], -rollout.steps.action.float())
            for session in range(SESSIONS):
                firsts = rollout.by_time(rollout.steps.action)[session, :, 0].tolist()
                expected = [step for action in firsts for step in world.since(action, session)[:horizon]]
                assert rows_of(rollout.steps, session) == expected


def filled(kind, rewards, terminated=False, horizon=1, **options):
    """A memory of one env whose observation is the step number."""
    memory = kind(kind.Options(**options), MemorySetup(1, 1, SPACES, 1, GAMMA, horizon, 1000, CPU))
    for time, reward in enumerate(rewards):
        add(memory, time, reward, terminated)
    return memory


def add(memory, time, reward, terminated=False, truncated=False, first=False):
    values = ([time], time, reward, terminated, truncated, [time + 1], first)
    memory.add(Transition(*(np.array([[value]]) for value in values)))


@pytest.mark.parametrize(("terminated", "target"), [(False, 4), (True, 2)])
def test_an_n_step_return_stops_at_the_end_of_its_episode(terminated, target):
    memory = filled(Replay, [1], n_step=3)
    add(memory, 1, 2, terminated, truncated=True)
    add(memory, 50, 100, first=True)
    sample = memory.read(np.array([[0, 2]]))
    assert (sample.reward + 8 * sample.discount).tolist() == [[target, 104]]
    assert sample.next_obs.flatten().tolist() == [2, 51]


def test_replay_draws_evenly_from_all_that_it_holds():
    sample = filled(Replay, range(13), max_size=5, batch_size=20_000).sample(Streams([0]))
    assert_close(sample.action[0].bincount() / 20_000, [0] * 8 + [0.2] * 5, 0.015)


def test_priorities_set_the_odds_and_weights_and_a_new_step_gets_the_highest():
    memory = filled(PrioritizedReplay, [1, 1, 2, 4], alpha=1, beta_spec=1, epsilon=0, batch_size=20_000)
    random = Streams([0])
    memory.update_priorities(memory.sample(random).reward)
    sample = memory.sample(random)
    assert_close(sample.action[0].bincount() / 20_000, [1 / 8, 1 / 8, 1 / 4, 1 / 2], 0.015)
    assert_close(sample.weight[0], torch.tensor([1, 1, 0.5, 0.25])[sample.action[0]])
    add(memory, 4, 0)
    assert_close(memory.sample(random).action[0].bincount() / 20_000, np.array([1, 1, 2, 4, 4]) / 12, 0.015)


@pytest.mark.parametrize("size", [1, 5, 16, 17, 300, 5000])
def test_the_sum_tree_agrees_with_a_cumulative_sum(size):
    random, tree, flat = np.random.default_rng(0), SumTree(2, size), np.zeros((2, size))
    for _ in range(3):
        index = np.stack([random.permutation(size)[: size // 2 + 1] for _ in range(2)])
        values = random.integers(1, 9, index.shape).astype(float)
        tree.set(index, values)
        np.put_along_axis(flat, index, values, 1)
        fractions = np.append(random.random(200), [0, np.nextafter(1, 0)])
        expected = [np.searchsorted(row.cumsum(), fractions * row.sum(), "right") for row in flat]
        assert np.array_equal(tree.find(np.stack([fractions] * 2)), expected)


def test_cross_entropy_keeps_the_episodes_at_or_above_its_quantile():
    memory = filled(OnPolicyCrossEntropy, [3, 9, 1, 7, 5], terminated=True, horizon=5, cross_entropy=0.5)
    assert [rollout.steps.reward.tolist() for rollout in memory.rollouts()] == [[[9, 7, 5]]]


@pytest.mark.parametrize(("envs", "history"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("in_place", [False, True])
def test_replay_from_a_real_env_never_joins_two_episodes(envs, history, in_place):
    env = counter(envs, in_place=in_place) | {"frame_op": "concat", "frame_op_len": history}
    group = start("DQN", env, memory={"max_size": 8, "batch_size": 200})
    for steps in range(1, 21):
        sample = advance(group, 1).agent.algorithm.memory.sample(Streams([0, 1]))
        pairs = torch.stack([sample.obs[..., -1], sample.next_obs[..., -1]], -1).flatten(0, 1).unique(dim=0)
        assert pairs.tolist() == [[0, 1], [1, 2], [2, 3]][:steps]
        assert (sample.discount > 0).all()


@pytest.mark.parametrize("value", [70_000.0, 2049.0])
def test_observations_come_back_from_replay_unchanged(value):
    sample = advance(start("DQN", counter(offset=value)), 1).agent.algorithm.memory.sample(Streams([0, 1]))
    assert (sample.obs.unique().item(), sample.next_obs.unique().item()) == (value, value + 1)


def test_acting_and_replay_see_the_same_frame_stacks():
    group, seen = start("A2C", counter() | {"frame_op": "stack", "frame_op_len": 3}, 1), []
    for _ in range(5):
        seen.append(advance(group, 1).agent.actor.past.ravel().tolist())
    ring = group.agent.algorithm.memory.ring
    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert ring.obs(ring.latest_rows(5))[0].tolist() == stacks
    assert seen == [stack[1:] for stack in stacks]  # the actor keeps what the next stack will need
