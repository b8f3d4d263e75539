"""Many steps in one call give the very results of one step at a time, and Python has no part in them."""

import copy
import functools
import math
import sys
from collections import Counter

import array_envs  # noqa: F401
import numpy as np
import pretend_gpu
import pytest
import torch
from group_kit import advance, hasty, raw_spec, weights
from pretend_gpu import with_pretend_gpu

import lab
from lab.compile.checking import Stale
from lab.core.state import copied, equal
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

pytestmark = pytest.mark.filterwarnings("error:meta.compile")
CARTPOLE, PENDULUM = {"name": "CartPole-v1"}, {"name": "Pendulum-v1", "max_t": 25}
NORMALISED = {"normalize_obs": True, "normalize_reward": True}
BATTERY, GRID = {"name": "NoisyBattery", "log_info": {"cost": "sum"}}, {"name": "SlipperyGrid"}
FALLING = {"lr_scheduler_spec": {"name": "LinearToZero"}}
SMALL = {"max_size": 50, "batch_size": 8}
CASES = {
    "dqn": ("DQN", CARTPOLE, {"net": {"update_type": "replace", "update_frequency": 70}, "memory": SMALL}),
    "dqn with all": (
        {"name": "DDQN", "action_policy": "ez_greedy"},
        CARTPOLE | NORMALISED | {"num_envs": 3, "frame_op": "concat"},
        {"net": FALLING, "memory": SMALL | {"n_step": 3, "use_cer": True}},
    ),
    "prioritised": ("DQN", GRID, {"memory": {"name": "PrioritizedReplay"}}),
    "rainbow": ("Rainbow", CARTPOLE | {"num_envs": 2}, {"memory": SMALL}),
    "acer": ("ACER", CARTPOLE | NORMALISED, {}),
    "recurrent dqn": ("DQN", CARTPOLE, {"net": {"type": "RecurrentNet"}, "memory": {"burn_in": 1, "bptt_steps": 2}}),
    "sac": ({"name": "SAC", "training_frequency": 1, "reset_frequency": 130}, PENDULUM | NORMALISED, {"net": FALLING}),
    "td3": ({"name": "TD3", "training_frequency": 1}, BATTERY | {"num_envs": 2}, {"net": {"update_frequency": 45}}),
    "ppo": ("PPO", CARTPOLE | NORMALISED | {"num_envs": 2}, {}),
    "ppo with draws": ("PPO", GRID | {"num_envs": 2}, {}),
    "python env": ("DQN", CARTPOLE | NORMALISED | {"array_env": False, "num_envs": 2}, {}),
    "python env with info": ("SAC", BATTERY | {"array_env": False}, {}),
    "vector env": ("PPO", {"name": "array_envs:poles", "num_envs": 2}, {}),
    "pixels": ("DQN", {"name": "lab.env.catch:Catch"}, {"memory": SMALL}),
}


def started(case, sessions=(0, 1), saved=None, compiled=True, env=None, **settings):
    algorithm, own, agent = CASES[case] if isinstance(case, str) else case
    raw = raw_spec(hasty(algorithm), own | {"max_frame": 1000} | (env or {}), **copy.deepcopy(agent))
    spec = resolve(raw)
    group = SessionGroup(spec, spaces_of(spec), sessions, compiled=compiled, **settings)
    group.start(saved)
    return group


@torch.no_grad()
def one_at_a_time(group, steps):
    for _ in range(steps):
        group.step()
    return group


def state(group):
    return copied(group.state_dict() | {"elapsed": 0})


def python_calls(work):
    calls = Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_name] * (event == "call")))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("case", CASES)
def test_a_loop_comes_to_the_state_of_single_steps_wherever_it_is_cut_or_resumed(case):
    expected, looped = state(one_at_a_time(started(case), 300)), started(case)
    for steps in (37, 1, 90, 45):
        advance(looped, steps).verify()
    resumed = started(case, saved=state(looped))
    assert equal(state(advance(looped, 127)), expected) and looped.rounds.loops and not looped.agent.fallbacks()
    assert torch.equal(weights(advance(resumed, 127)), weights(looped)) and not looped.envs.fallbacks()
    assert [one.recent for one in resumed.sessions] == [one.recent for one in looped.sessions] != [[], []]


@pytest.mark.parametrize("case", ["dqn with all", "td3", "ppo with draws"])
def test_a_session_owes_nothing_to_its_company(case):
    assert torch.equal(weights(advance(started(case), 150))[1], weights(advance(started(case, [1]), 150))[0])


@pytest.mark.parametrize("case", ["td3", "ppo with draws", "dqn with all"])
def test_it_plays_what_gymnasiums_env_does_uncompiled(case):
    ours, theirs = (advance(started(case, compiled=on, env={"array_env": on}), 70) for on in (True, False))
    for own, other in zip(ours.sessions, theirs.sessions, strict=True):
        np.testing.assert_allclose(own.recent, other.recent, rtol=1e-3)
        assert own.recent and own.unlogged.keys() == other.unlogged.keys()
        np.testing.assert_allclose(*(list(one.unlogged.values()) for one in (own, other)), rtol=1e-3)
    torch.testing.assert_close(weights(ours), weights(theirs), atol=2e-3, rtol=0)


@lab.register
class CappedTarget(lab.DQN):
    def q_target(self, batch):
        return super().q_target(batch).clamp(max=20)

    def step_columns(self, outputs, action):
        return {"best": outputs.amax(-1)}


@pytest.mark.parametrize(
    "case",
    [
        ("CappedTarget", CARTPOLE | NORMALISED, {}),
        ("SAC", PENDULUM, {}),
        ("TD3", BATTERY, {}),
        ("DQN", GRID, {}),
        ("Rainbow", GRID, {}),
    ],
)
def test_python_has_no_part_in_a_step_or_an_update(case):
    group = advance(started(case, [0]), 200)
    before, calls = group.agent.algorithm.opt_steps[0], python_calls(lambda: advance(group, 400))
    assert group.agent.algorithm.opt_steps[0] == before + 100
    assert calls["advance"] < 100 and calls["call_torch"] == 0
    assert calls["update"] + calls["act"] + calls["add"] + calls["observe"] < 10


def test_a_variants_own_hooks_are_called_at_every_step():
    @lab.register
    class HookCounting(lab.DQN):
        calls = rounds = 0

        def after_step(self, before):
            self.calls += 1
            super().after_step(before)

        def train(self, batch):
            self.rounds += batch.reward.sum().item() > 0
            return super().train(batch)

    group = advance(started(("HookCounting", CARTPOLE, {})), 208)
    assert (group.agent.algorithm.calls, group.agent.algorithm.rounds) == (200, 50) and group.rounds.loops


def test_an_update_that_reads_the_frame_is_not_frozen_by_a_loop():
    @lab.register
    class FrameReading(lab.DQN):
        def q_target(self, batch):
            return super().q_target(batch) * (1 if self.frame < 100 else 0.5)

    with pytest.warns(UserWarning, match="reads self.frame"):
        looped = advance(started(("FrameReading", CARTPOLE, {})), 200)
    eager = advance(started(("FrameReading", CARTPOLE, {}), compiled=False), 200)
    torch.testing.assert_close(weights(looped), weights(eager), atol=1e-4, rtol=0)


def test_a_hook_that_wraps_its_parents_is_called_too():
    calls = []

    @lab.register
    class Decorated(lab.DQN):
        @functools.wraps(lab.DQN.train)
        def train(self, batch):
            return calls.append(1) or super().train(batch)

    assert advance(started(("Decorated", CARTPOLE, {})), 208).agent.algorithm.opt_steps[0] == len(calls) == 50


def test_an_array_env_that_changes_itself_stays_in_numpy_while_the_learner_loops():
    looped, eager = (advance(started(("DQN", {"name": "MovingGoal"}, {}), compiled=on), 200) for on in (True, False))
    assert [one.recent for one in looped.sessions] == [one.recent for one in eager.sessions]
    assert "MovingGoal runs in NumPy: it reads" in looped.envs.fallbacks()[0] and (4, False) in looped.rounds.loops


@pytest.mark.slow
def test_an_index_out_of_range_is_traced_to_the_envs_own_line(tmp_path):
    raw = raw_spec("PPO", {"name": "ShortTable", "max_frame": 2000}, {"max_session": 1, "random_baseline": False})
    (error,) = lab.run(raw, data_dir=tmp_path).errors
    assert (
        error["frame"] == 24 and "index 24 is out of bounds" in error["message"] and "array_envs.py" in error["message"]
    )


SHARED = {"scale": 1.0}


def test_an_env_that_changes_what_an_update_reads_is_found(monkeypatch):
    @lab.register
    class SharedScale(lab.DQN):
        def q_target(self, batch):
            return super().q_target(batch) * SHARED["scale"]

    group = advance(started(("SharedScale", CARTPOLE | {"array_env": False}, {})), 100)
    env = group.envs.pool.adapters[0].core
    env.step = lambda action, step=env.step: monkeypatch.setitem(SHARED, "scale", 2.0) or step(action)
    with pytest.raises(Stale, match=r"the env has changed SHARED\['scale'\]"):
        advance(group, 100)


@pytest.mark.parametrize("case", ["dqn", "td3", "ppo with draws", "recurrent dqn"])
def test_evaluations_on_envs_that_are_used_again_score_as_eager_ones_on_new_envs(case):
    group, eager = started(case), started(case, compiled=False)
    with torch.no_grad():
        for purpose, rows in enumerate(([0, 1], [1], [0, 1])):
            ours, theirs = (one._play(rows, 12, purpose) for one in (group, eager))
            assert ours == {row: pytest.approx(scores, rel=1e-4) for row, scores in theirs.items()} != {}
    assert [bool(envs.programs) for envs in group.reused.values()] == [True] and group.agent.updater.compiler.bound


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_loop_stops_at_the_very_step_that_reaches_the_goal(algorithm):
    frames = []
    for until in (0, math.inf):
        spec = resolve(raw_spec(hasty(algorithm), CARTPOLE | {"max_t": 7, "max_frame": 2000}, {"stop_at_return": 5}))
        (group := SessionGroup(spec, spaces_of(spec), [0], compiled=True)).start()
        group.due = math.inf
        with torch.no_grad():
            while not group.step(min(until, 2000)):
                pass
        frames.append(group.frame)
    assert frames == [700, 700] and group.rounds.loops


def failures(group):
    group.due = math.inf
    with torch.no_grad():
        while group.frame < 300:
            group.step(300)
    return [(session.frame, session.failure[0]) if session.failure else None for session in group.sessions]


def test_a_fault_within_a_loop_stops_its_own_session_at_its_own_frame():
    case = "DQN", {"name": "Overflowing"}, {}
    found = failures(group := started(case, range(4)))
    assert set(found) == {None, (150, "Overflowing, env 0: the reward is not finite")}
    row = found.index(None)
    assert torch.equal(weights(group)[row], weights(advance(started(case, [row]), 300))[0])


def test_an_interruption_ends_a_loop_and_leaves_no_number_drawn(monkeypatch):
    monkeypatch.setattr("lab.train.rounds.MOMENT", 1000)
    group = advance(started("python env"), 100)
    group.due = math.inf
    with torch.no_grad():
        group.rounds.pace = 200
        group.step(900, lambda frame: frame >= 260)
    assert group.frame == 260
    assert equal(state(advance(group, 20)), state(one_at_a_time(started("python env"), 150)))


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "recurrent dqn"])
@with_pretend_gpu
def test_on_a_gpu_it_matches_the_cpu_and_resumes_exactly(case):
    device = pretend_gpu.card.device
    group, on_cpu = advance(started(case, device=device), 45), advance(started(case), 70)
    resumed = started(case, saved=copy.deepcopy(group.state_dict()), device=device)
    assert torch.equal(weights(advance(group, 25)), weights(one_at_a_time(resumed, 25))) and group.rounds.loops
    group.verify()
    assert group.envs.fallbacks() + group.agent.fallbacks() == []
    torch.testing.assert_close(weights(group).cpu(), weights(on_cpu), atol=1e-3, rtol=0)
    for ours, theirs in zip(group.sessions, on_cpu.sessions, strict=True):
        np.testing.assert_allclose(ours.recent, theirs.recent, rtol=1e-3)


@pytest.mark.slow
@with_pretend_gpu
def test_on_a_gpu_a_round_is_one_graph_and_no_frame_crosses(monkeypatch):
    monkeypatch.setattr("lab.train.rounds.MOMENT", 1000)
    card, group = pretend_gpu.card, started(("DQN", CARTPOLE | NORMALISED, {}), device=pretend_gpu.card.device)
    advance(group, 40).rounds.pace, group.due = 32, math.inf
    replays, waits, card.uploads[:] = card.replays, card.waits, []
    with torch.no_grad():
        group.step(72)
    assert (group.frame, card.replays - replays) == (72, 8) and card.waits - waits < 16
    assert not group.agent.algorithm.memory.ring.columns["frame"][8:40].any()  # the host's copy
    assert failures(started(("DQN", {"name": "Overflowing"}, {}), range(4), device=card.device)) == failures(
        started(("DQN", {"name": "Overflowing"}, {}), range(4))
    )
