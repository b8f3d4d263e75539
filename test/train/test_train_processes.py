"""Memory planning, repeatability, and workers of one model."""

import gc
import os
import threading
import time
from functools import partial

import pytest
import torch
from group_kit import advance, assert_close, hasty, raw_spec, start, weights

import lab
from lab.algorithm.actor_critic import A3C
from lab.core.processes import apart, process_context
from lab.experiment.pack import Pack
from lab.experiment.trial import Trial, deliver, next_segment
from lab.ops.streams import derive_seed
from lab.spec.resolve import resolve
from lab.train import checks, plan, resources
from lab.train.checks import spaces_of
from lab.train.footprint import measure
from lab.train.hogwild import join_model, share_model

SMALL = {"hid_layers": [8]}


def last_policies(raw, folder):
    """Runs a trial in real worker processes. Returns each session's final weights."""
    trial = Trial(folder, 0, resolve(raw), interrupt := threading.Event())
    Pack({0: trial.spec}).run(next_segment([trial]), partial(deliver, {0: trial}), interrupt)
    trial.close()
    assert trial.record.data["status"] == "done", trial.record.data
    saved = [torch.load(path) for path in sorted(folder.glob("t0/s*/last.pt"))]
    return torch.stack([torch.cat([x.flatten() for x in policy["nets"][0][0].values()]) for policy in saved])


def hungry_spec(**meta):
    """Four sessions that each need a little over 1 GB for their replay."""
    env = {"name": "known_envs:Screen", "max_frame": 10**7}
    return resolve(raw_spec("DQN", env, {"compile": False} | meta, memory={"max_size": 8_000_000}, net=SMALL))


@pytest.mark.parametrize(
    ("gigabytes", "groups", "concurrent"),
    [(8, [[0, 1], [2, 3]], 2), (3, [[0], [1], [2], [3]], 2), (1.5, [[0], [1], [2], [3]], 1)],
)
def test_sessions_that_do_not_fit_together_are_planned_in_turns(monkeypatch, gigabytes, groups, concurrent):
    monkeypatch.setattr(resources, "usable_memory", lambda: gigabytes * 1e9)
    _, planned = checks.check(hungry_spec(), cores=2)
    assert (planned.groups, planned.concurrent) == (groups, concurrent)


@pytest.mark.parametrize(
    ("meta", "message"),
    [({}, r"one session needs 1\.0 GB.* 0\.8 GB"), ({"distributed": "shared"}, r"the workers need 1\.3 GB.* 0\.8 GB")],
)
def test_a_memory_that_cannot_fit_is_refused_with_both_numbers(monkeypatch, meta, message):
    monkeypatch.setattr(resources, "usable_memory", lambda: 0.8e9 / plan.MEMORY_SHARE)
    with pytest.raises(lab.SpecError, match=message):
        checks.check(hungry_spec(**meta))


@pytest.mark.parametrize(
    ("batch_size", "array_env", "frames", "count"),
    [(64, True, 1e4, 1), (512, True, 1e4, 2), (64, False, 1e4, 2), (64, True, 1e5, 2)],
)
def test_a_trial_is_split_only_if_it_has_work_to_share_out(batch_size, array_env, frames, count):
    env = {"name": "CartPole-v1", "array_env": array_env, "max_frame": frames}
    spec = resolve(raw_spec("DQN", env, memory={"batch_size": batch_size}, net={"hid_layers": [64, 64]}))
    assert len(checks.check(spec, cores=2)[1].groups) == count


@pytest.mark.parametrize(("width", "threads"), [(256, 1), (1024, 2)])
def test_spare_cores_become_threads_only_for_a_net_large_enough_to_gain(width, threads):
    spec = resolve(raw_spec("SAC", "Pendulum-v1", {"max_session": 1}, net={"hid_layers": [width, width]}))
    assert checks.check(spec, cores=2)[1].threads == threads


@pytest.mark.slow
def test_a_seed_repeats_exactly_and_sessions_in_turns_learn_the_same(monkeypatch, tmp_path):
    meta = {"max_session": 2, "eval": {"episodes": 0}, "log_frequency": 64}
    raw = raw_spec(hasty("DQN"), {"name": "CartPole-v1", "max_frame": 64}, meta, net=SMALL)
    first, again = (last_policies(raw, tmp_path / name) for name in ("first", "again"))
    assert torch.equal(first, again)
    other = last_policies(raw | {"meta": meta | {"seed": 1}}, tmp_path / "other")
    assert len(torch.cat([first, other]).unique(dim=0)) == 4

    needed = measure(spec := resolve(raw), spaces_of(spec)).in_main_memory("cpu")
    monkeypatch.setattr(resources, "usable_memory", lambda: 1.5 * needed)
    assert Pack({0: resolve(raw)}).plan.groups == [[0], [1]]
    assert_close(last_policies(raw, tmp_path / "in turns"), first)


def joined(algorithm, number, mode, model=None):
    group = start(hasty(algorithm), sessions=[number], meta={"distributed": mode}, net=SMALL)
    model = model or share_model(group.agent)
    join_model(group.agent, model, mode)
    return group, model


def work(algorithm, mode, model):
    advance(joined(algorithm, 1, mode, model)[0], 16)


@pytest.mark.parametrize("algorithm", ["A3C", "DQN"])
@pytest.mark.parametrize("mode", ["shared", "synced"])
def test_another_process_moves_the_common_weights_and_optimiser_state(algorithm, mode):
    group, model = joined(algorithm, 0, mode)
    before = weights(group)
    process = process_context().Process(target=work, args=(algorithm, mode, model))
    process.start()
    process.join()
    assert process.exitcode == 0

    alone = advance(start(hasty(algorithm), sessions=[1], meta={"distributed": mode}, net=SMALL), 16)
    for ours, theirs in zip(group.agent.steppers, alone.agent.steppers, strict=True):
        assert_close(ours.params, theirs.params)
        assert_close(ours.moments["mean"], theirs.moments["mean"])
    assert torch.equal(weights(group), before) == (mode == "synced")  # a synced worker catches up at its own step
    assert torch.equal(weights(advance(group, 12)), torch.cat([params for params, _ in model], 1))


@lab.register
class OneLearner(A3C):
    """Only session 0 learns. The other worker waits until it sees the weights move."""

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.initial = self.actor.stack.params.clone()

    def observe(self, transition):
        if self.setup.seeds[0] != derive_seed(0, 1):
            return super().observe(transition)
        give_up = time.monotonic() + 120
        while self.frame == 1 and torch.equal(self.actor.stack.params, self.initial) and time.monotonic() < give_up:
            time.sleep(0.05)
        return False


@pytest.mark.linux  # it starts a trial without a run, so only a forked worker has this file's classes
def test_a3c_workers_split_the_budget_and_end_with_each_others_learning(tmp_path):
    meta = {"max_session": 2, "eval": {"episodes": 0}, "distributed": "shared"}
    raw = raw_spec(hasty("OneLearner"), {"name": "CartPole-v1", "max_frame": 64}, meta, net=SMALL)
    _, idler = last_policies(raw, tmp_path)
    assert [torch.load(path)["frame"] for path in tmp_path.glob("t0/s*/last.pt")] == [32, 32]
    initial = start("A3C", sessions=[1], net=SMALL).agent.weights(0)["nets"][0][0]
    assert 0 < (idler - torch.cat([values.flatten() for values in initial.values()])).abs().max() < 0.05


def test_a_child_never_frees_its_parents_garbage(tmp_path):
    class Owner:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        cycle = Owner()
        cycle.itself, cycle = cycle, None
        apart(gc.collect, "the test")
    finally:
        gc.enable()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]
