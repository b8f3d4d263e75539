"""A variant compiles as its parent does, or says why not. Either way it computes what its code says."""

import functools
import itertools
import os
import random
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import variant_kit  # noqa: F401
from group_kit import advance, hasty, start, weights

import lab
from lab.compile import compiler
from lab.compile.arrays import compiled_on
from lab.compile.checking import Stale

SETTINGS = {"scale": 1.0}
CALLS = 0


def trained(algorithm, env, compiled, between=lambda algorithm: None):
    global CALLS
    CALLS, SETTINGS["scale"] = 0, 1.0
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    group = start(hasty(algorithm), env, net={"hid_layers": [8], "optim_spec": {"name": "SGD", "lr": 0.003}})
    if compiled:
        group.agent.compile()
    for _ in range(3):
        between(advance(group, 9).agent.algorithm)
    return group


@pytest.mark.slow
@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(name, "CartPole-v1") for name in ["KLPPO", "MunchausenDQN", "AWR", "RNDPPO"]]
    + [(name, "Pendulum-v1") for name in ["MeanSAC", "TruncatedSAC", "LogisticPPO"]],
)
def test_traced_training_matches_eager(algorithm, env):
    for name in ("kl_ppo", "munchausen_dqn", "mean_sac", "awr", "rnd_ppo"):
        lab.load_spec(Path(__file__).parents[2] / "examples/variants.json", name)
    compiled, eager = (trained(algorithm, env, flag) for flag in (True, False))
    assert compiled.agent.compile_obstacle() is None
    assert len(compiled.agent.updater.compiler.programs) >= 2
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=0)
    ours, theirs = (group.agent.report([1])[0] for group in (compiled, eager))
    assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)


def counting(self, q):
    self.count += 1
    return self.count


def appending(self, q):
    self.seen.append(1)
    return len(self.seen)


def rebinding(self, q):
    self.level = self.level + 1
    return self.level


def counting_globally(self, q):
    global CALLS
    CALLS += 1
    return CALLS


def in_an_array(self, q):
    self.array[0] += 1
    return float(self.array[0])


FROZEN = {
    "item": (lambda self, q: q.abs().max().item(), "value"),
    "branch": (lambda self, q: 2 if q.mean() > 0 else 1, "value"),
    "numpy": (lambda self, q: float(q.detach().numpy().std()), "value|numpy"),
    "frame": (lambda self, q: self.frame, "self.frame"),
    "steps": (lambda self, q: int(self.opt_steps[0]), "self.opt_steps"),
    "counter": (counting, "count"),
    "list": (appending, "seen"),
    "new tensor": (rebinding, "level"),
    "global": (counting_globally, "CALLS"),
    "array": (in_an_array, "array"),
    "set outside": (lambda self, q: self.outside, "outside"),
    "dict set outside": (lambda self, q: SETTINGS["scale"], "SETTINGS"),
    "random": (lambda self, q: random.random(), "random"),
    "numpy random": (lambda self, q: np.random.rand(), "random"),
    "torch random": (lambda self, q: torch.rand(()), "random"),
    "list of tensors": (lambda self, q: torch.tensor([row.mean() for row in q])[:, None], "value"),
    "set later": (lambda self, q: getattr(self, "later", 0), "later|attribute"),
    "slots": (lambda self, q: self.slotted.value, "value"),
    "resized": (lambda self, q: torch.sum(q.detach(), 2, out=torch.empty(0)), "resizes"),
    "print": (lambda self, q: print() or 1, "print|write"),
    "bound method": (lambda self, q: self.beta(), r"beta.__self__.value"),
    "partial": (lambda self, q: self.scaled(), r"scaled.args"),
    "iterator": (lambda self, q: next(self.numbers), "numbers, a count"),
    "iterator's method": (lambda self, q: self.following(), "following.__self__"),
    "scheduler": (lambda self, q: self.scheduler.get_last_lr()[0], "scheduler._last_lr"),
    "closure": (lambda self, q: self.closed(), "level"),
    "built name": (lambda self, q: getattr(self, "".join(["out", "side"][: q.dim()])), "outside"),
    "asdict": (lambda self, q: sum(asdict(self.slotted).values()), "slotted.value"),
    "mode": (lambda self, q: 1 + self.switch.training, "switch.training"),
    "new data": (lambda self, q: self.swapped, "swapped"),
    "later branch": (lambda self, q: 1 if self.outside < 2 else 5, "outside"),
}


@dataclass(slots=True)
class Slotted:
    value: float = 0.0

    def read(self):
        return self.value


def weighted_by(weight):
    @lab.register
    class Weighted(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.count, self.outside, self.seen, self.level, self.array = 0, 1, [], torch.zeros(()), np.zeros(1)
            self.slotted, self.numbers, self.following = Slotted(), itertools.count(), itertools.count().__next__
            self.beta, self.scaled = Slotted().read, functools.partial(sum, [0])
            self.scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], 1.0), 1, 0.5)
            self.switch, self.swapped, level = torch.nn.Identity(), torch.zeros(()), 0

            def closed(more=0):
                nonlocal level
                return (level := level + more)

            self.closed = closed

        def q_target(self, batch):
            return super().q_target(batch) + weight(self, self.actor(batch.obs))

    return "Weighted"


def change_outside(algorithm):
    algorithm.outside += 1
    SETTINGS["scale"] += 1
    algorithm.beta.__self__.value += 1
    algorithm.switch.train(not algorithm.switch.training)
    algorithm.swapped.data = algorithm.swapped + 1
    algorithm.scaled.args[0].append(algorithm.closed(1))
    algorithm.scheduler.optimizer.step(), algorithm.scheduler.step()
    algorithm.slotted.value = algorithm.later = algorithm.outside


@pytest.mark.parametrize("name", FROZEN)
def test_what_tracing_would_freeze_runs_eagerly_and_is_named(name):
    weight, reason = FROZEN[name]
    algorithm = weighted_by(weight)
    with pytest.warns(UserWarning, match=f"Weighted.update cannot be compiled, so this runs eagerly: .*({reason})"):
        compiled = trained(algorithm, "CartPole-v1", True, change_outside)
    eager = trained(algorithm, "CartPole-v1", False, change_outside)
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-5, rtol=0)


class Warming(lab.Head):
    def __init__(self, counts):
        super().__init__(2, per_action=True)
        self.counts, self.heat = counts, 1.0

    def forward(self, outputs):
        self.heat += 0.01 * self.counts
        return super().forward(outputs) / self.heat


@pytest.mark.parametrize("counts", [True, False])
def test_a_heads_own_attribute_is_guarded(counts):
    def heat_up(algorithm):
        for model in (model for net in (algorithm.actor, algorithm.target) for model in net.stack.models):
            next(iter(model.heads.values())).heat += 1

    lab.register(type("Heated", (lab.DQN,), {"build_actor": lambda self: self.setup.nets.actor(Warming(counts))}))
    with pytest.warns(UserWarning, match=r"cannot be compiled, so this runs eagerly: it (changes|reads) Warming\.heat"):
        compiled = trained("Heated", "CartPole-v1", True, heat_up)
    eager = trained("Heated", "CartPole-v1", False, heat_up)
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-5, rtol=0)


def test_a_program_that_differs_from_its_eager_call_is_never_used(monkeypatch):
    class Faulty(compiler.Program):
        def __call__(self, tensors):
            return [values + 1 for values in super().__call__(tensors)]

    monkeypatch.setattr(compiler, "Program", Faulty)
    with pytest.warns(UserWarning, match="runs eagerly: its program gave other results than an eager call"):
        faulty = trained("DQN", "CartPole-v1", True)
    assert sorted(faulty.agent.updater.uncompiled) == ["act", "update"]
    torch.testing.assert_close(weights(faulty), weights(trained("DQN", "CartPole-v1", False)), atol=1e-6, rtol=0)


def test_recording_again_finds_what_no_guard_sees_and_changes_nothing(monkeypatch):
    monkeypatch.setenv("BONUS", "1")
    algorithm = weighted_by(lambda self, q: float(os.environ["BONUS"]))
    checked, unchecked = (trained(algorithm, "CartPole-v1", True) for _ in range(2))
    checked.verify()
    assert torch.equal(weights(advance(checked, 9)), weights(advance(unchecked, 9)))
    assert checked.agent.report([0, 1]) == unchecked.agent.report([0, 1])
    monkeypatch.setenv("BONUS", "2")
    with pytest.raises(Stale, match=r"Weighted.update no longer does what was compiled, from aten\.add"):
        checked.verify()


def test_an_array_function_is_recorded_again_too(monkeypatch):
    def pay(_, state):
        state += float(os.environ["BONUS"])

    monkeypatch.setenv("BONUS", "1")
    program = compiled_on(None, pay, [state := np.zeros(3)])
    assert program() and program.verify() is None and state.tolist() == [1, 1, 1]
    monkeypatch.setenv("BONUS", "2")
    with pytest.raises(Stale):
        program.verify()


def test_reading_the_time_is_found():
    with pytest.warns(UserWarning, match="something else at each call"):
        trained(weighted_by(lambda self, q: time.perf_counter() % 1), "CartPole-v1", True)


def test_constants_and_tensors_changed_in_place_stay_compiled():
    algorithm = weighted_by(lambda self, q: self.level.add_(0.1) + self.count + SETTINGS["scale"])
    with warnings.catch_warnings(action="error"):
        compiled = trained(algorithm, "CartPole-v1", True)
    torch.testing.assert_close(weights(compiled), weights(trained(algorithm, "CartPole-v1", False)), atol=1e-5, rtol=0)


def test_a_variant_may_change_what_its_parents_update_reads():
    def change(algorithm):
        algorithm.options = algorithm.options.model_copy(update={"val_loss_coef": algorithm.frame})

    lab.register(type("Changing", (lab.PPO,), {"__module__": __name__}))
    with pytest.warns(UserWarning, match="reads self.options, which has changed"):
        compiled = trained("Changing", "CartPole-v1", True, change)
    torch.testing.assert_close(
        weights(compiled), weights(trained("Changing", "CartPole-v1", False, change)), atol=1e-4, rtol=0
    )


@lab.register
class InferringDQN(lab.DQN):
    def q_target(self, batch):
        with torch.inference_mode():
            target = super().q_target(batch).double().float().t().contiguous().t()
        return target.clone()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:meta.compile")
def test_a_copy_in_inference_mode_is_not_taken_for_a_view():
    compiled, eager = (trained("InferringDQN", "CartPole-v1", flag) for flag in (True, False))
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=0)


def clip_on_one_side(_, state):
    state[:, 0] += 1
    state[:, 1] = (np.clip(state[:, 0], 0, None) >= 3) + 2.0 * (np.clip(state[:, 0], None, 9) > 4)


def delay_line(_, state):
    state[:, 2::2] = state[:, :-2:2]
    state[:, 0] += 1


@pytest.mark.parametrize("function", [clip_on_one_side, delay_line])
def test_numpys_meaning_holds_after_the_first_step_too(function):
    ours, theirs = (np.zeros((3, 8), order="F") for _ in range(2))  # as array envs lay theirs out
    run = compiled_on(None, function, [ours])
    for _ in range(6):
        function(None, theirs)
        assert run() and ours.tolist() == theirs.tolist()
