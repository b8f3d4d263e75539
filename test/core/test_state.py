"""Whatever data an algorithm, a memory or a head keeps comes back at a resume, in a pack and in a policy."""

import copy
import enum
import io
import itertools
import logging
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from group_kit import RAW, advance, hasty, raw_spec, start, weights
from hypothesis import given
from hypothesis import strategies as st
from resume_kit import small_spec

import lab
import lab.cli
from lab.core.objects import Unsavable
from lab.core.row_values import RowsDiffer
from lab.core.state import Stateful, capture, equal, restore
from lab.spec.load import spec_from_dict
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

Pair = namedtuple("Pair", "a b")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclass(frozen=True, slots=True)
class Point:
    x: object


@dataclass
class Tally:
    steps: int = 0
    seen: list = field(default_factory=list)

    def add(self):
        self.steps += 1
        self.seen.append(Point(self.steps))


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(-(2**70), 2**70), st.floats(allow_nan=False), st.text("ab_"), st.binary()),
    *(st.sampled_from(Phase), st.dates(), st.datetimes(), st.timedeltas(), st.fractions()),
    *(st.integers(0, 99).map(np.int16), st.floats(0, 1).map(np.float32), st.dates().map(np.datetime64)),
)
KEYS = st.recursive(LEAVES, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=1), max_leaves=3)


def containers(inner):
    dicts, lists = st.dictionaries(KEYS, inner, max_size=3), st.lists(inner, max_size=3)
    kinds = (lists.map(tuple), lists.map(lambda items: deque(items, 5)), dicts.map(OrderedDict), inner.map(Point))
    return st.one_of(dicts, lists, *kinds, st.builds(Pair, inner, inner), st.lists(KEYS, max_size=3).map(Counter))


@given(st.recursive(LEAVES | st.sets(KEYS, max_size=1), containers, max_leaves=8))
def test_plain_data_comes_back_as_it_was_with_its_types(value):
    again = restore(None, through_a_file(capture(value)))
    assert again == value and repr(again) == repr(value)


def test_state_is_found_behind_methods_closures_and_references_back():
    class Owner(Stateful):
        def __init__(self):
            count = 0

            def bump():
                nonlocal count
                count += 1
                return count

            self.bump, self.add, self.note = bump, Tally().add, partial(list.append, [])
            self.by_key, self.friend = defaultdict(lambda: defaultdict(int)), Tally(seen=[self])
            self.log, self.square = logging.getLogger("x"), lambda x: x * x

    before, after = Owner(), Owner()
    before.bump(), before.add(), before.note(3)
    before.by_key[1, 2][b"x"] += 1
    after.load_state_dict(through_a_file(before.state_dict()))
    after.by_key[1, 2][b"y"] += 2
    assert (after.bump(), after.add.__self__, after.note.args) == (2, Tally(1, [Point(1)]), ([3],))
    assert after.by_key == {(1, 2): {b"x": 1, b"y": 2}} and after.friend.seen == [after] and after.square(3) == 9


@lab.register
class Counting(lab.DQN):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.counter, self.frames, self.tally, self.by_pair = Counter(), set(), Tally(), {}
        self.rate = options.gamma

    def observe(self, transition):
        self.counter["frames"] += 1
        self.frames.add(self.frame)
        self.tally.add()
        self.by_pair[0, 1] = self.by_pair.get((0, 1), 0) + 1
        return super().observe(transition)


def test_counters_sets_dataclasses_and_tuple_keys_go_on_after_a_resume():
    first, second = advance(start(hasty("Counting")), 30), start(hasty("Counting") | {"gamma": 0.5})
    second.start(through_a_file(first.state_dict()))
    algorithm = advance(second, 30).agent.algorithm
    counts = algorithm.counter["frames"], len(algorithm.frames), algorithm.tally.steps, algorithm.by_pair[0, 1]
    assert counts == (60, 60, 60, 60) and algorithm.tally.seen == list(map(Point, range(1, 61)))
    assert algorithm.rate == 0.5  # it was copied from the spec, and never changed


def test_data_that_may_mix_the_rows_takes_a_pack_apart():
    specs = {trial: spec_from_dict(raw_spec(hasty("Counting")), {"meta.seed": trial}) for trial in range(2)}
    (pack := SessionGroup(specs, spaces_of(specs[0]), [0, 1])).start()
    assert len(dict(pack.trial_states())) == 2
    with pytest.raises(RowsDiffer, match=r"algorithm\.counter does not lead"):
        dict(advance(pack, 1).trial_states())


def test_what_cannot_be_saved_is_refused_before_training(tmp_path):
    @lab.register
    class Hiding(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.tally = Tally(seen=[(n for n in itertools.count())])

    with pytest.raises(
        lab.SpecError, match=r"Hiding\.tally\.seen holds a value of type generator.*unsaved = \('tally',\) to Hiding"
    ):
        lab.run(small_spec("Hiding"), data_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
    lab.register(type("Hiding", (Hiding,), {"unsaved": ("tally",)}))
    assert "tally" not in start("Hiding").agent.algorithm.state_dict()


@lab.register
class Habit(lab.DQN):
    """Each session comes to favour another action. The table is as long as the sessions by chance."""

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.habit, self.table = torch.zeros(setup.sessions, 1, 2), torch.tensor([1e3, 1e3])
        self.own = torch.nn.functional.one_hot(torch.arange(setup.sessions) % 2, 2).unsqueeze(1)

    def update(self, batch):
        self.habit += self.own
        return super().update(batch)

    def greedy(self, outputs):
        return (outputs + self.habit * self.table).argmax(-1)


@pytest.mark.slow
def test_a_saved_policy_acts_on_what_the_algorithm_learned_in_an_export_too(tmp_path):
    run = lab.run(small_spec("Habit", changes={"meta.cores": 1}), data_dir=tmp_path)
    observations = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    for session in (0, 1):
        policy = lab.load_policy(run.path, session=session)
        assert {int(policy.act(one)) for one in observations} == {session}
    assert lab.cli.main([str(run.path), "export", "--session", "1"]) == 0
    program = torch.export.load(next(run.path.rglob("*.pt2"))).module()
    assert program(torch.from_numpy(observations)).tolist() == [1] * 20


@lab.register
class KeepingDQN(lab.DQN):
    def step_columns(self, outputs, action):
        return {"twice": 2.0 * action, "q": outputs}

    def update(self, batch):
        self.log(gap=(batch.columns["twice"] - 2 * batch.action).abs() + (batch.columns["q"].shape[-1] - 2))
        return super().update(batch)


@lab.register
class KeepingPPO(lab.PPO):
    def step_columns(self, outputs, action):
        return {"log_prob": self.distribution(outputs).log_prob(action)}

    def policy_loss(self, policy, ratio, batch):
        self.log(gap=(batch.columns["log_prob"] - batch.log_prob).abs())
        return super().policy_loss(policy, ratio, batch)


@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize(
    ("name", "agent"),
    [("KeepingDQN", {"memory": {"name": "PrioritizedReplay", "n_step": 2, "max_size": 12}}), ("KeepingPPO", {})],
)
def test_a_column_comes_back_with_its_own_step_compiled_and_after_a_resume(name, agent):
    whole, resumed = (start(hasty(name), {"name": "CartPole-v1", "num_envs": 2} | RAW, **agent) for _ in range(2))
    whole.agent.compile(), resumed.agent.compile()
    resumed.start(copy.deepcopy(advance(whole, 13).state_dict()))
    assert torch.equal(weights(advance(resumed, 20)), weights(advance(whole, 20)))
    assert [row["gap"] for row in resumed.agent.report([0, 1])] == pytest.approx([0, 0], abs=1e-6)


@lab.register
class Fourier(torch.nn.Module):
    """Its projection is a plain attribute, and it counts its updates."""

    def __init__(self, options, inputs):
        super().__init__()
        self.projection, self.linear, self.calls = torch.randn(inputs.shape[0], 8), torch.nn.Linear(8, 8), Counter()

    def forward(self, x):
        self.calls["training"] += self.training
        return self.linear((x @ self.projection).sin()) * (1 + 0.1 * self.calls["training"])


class Scaled(lab.Head):
    def __init__(self):
        super().__init__(2, per_action=True)
        self.scale, self.shift = torch.nn.Parameter(torch.rand(2)), torch.nn.Parameter(torch.rand(2))

    def forward(self, outputs):
        return outputs * self.scale + self.shift


@lab.register
class ScaledDQN(lab.DQN):
    def build_actor(self):
        torch.nn.init.constant_((head := Scaled()).shift, 0.25)
        return self.setup.nets.actor(head)


def test_a_modules_plain_attributes_come_back_at_a_resume_and_in_a_policy():
    whole, resumed, other = (start(hasty("DQN"), sessions=rows, net={"type": "Fourier"}) for rows in (2, 2, [5]))
    resumed.start(through_a_file(advance(whole, 20).state_dict()))
    assert torch.equal(weights(advance(resumed, 20)), weights(advance(whole, 20)))
    other.agent.load_weights(0, through_a_file(resumed.policy(1)))
    with torch.no_grad():
        ours, theirs = (group.agent.algorithm.actor(torch.ones(len(group.seeds), 1, 4)) for group in (whole, other))
    assert theirs[0, 0].tolist() == pytest.approx(ours[1, 0].tolist(), rel=1e-5)
    assert other.agent.algorithm.actor.models(0)[0].body.calls["training"] == 8


def test_a_heads_random_start_is_its_own_sessions_and_what_was_set_later_stays():
    among, alone = (start("ScaledDQN", sessions=sessions).agent.algorithm.actor for sessions in ([0, 1], [1]))
    scales = [net.parameter("heads.policy.scale") for net in (among, alone)]
    assert torch.equal(scales[0][1], scales[1][0]) and not torch.equal(*scales[0])
    assert (among.parameter("heads.policy.shift") == 0.25).all()


def test_attributes_that_began_as_one_object_or_as_nan_come_back_apart():
    def fresh():
        zeros = torch.zeros(2)
        return {"best": zeros, "last": zeros, "rows": [np.zeros(1)] * 2, "span": slice(1)}

    used = {
        "best": torch.ones(2),
        "last": torch.full((2,), 5.0),
        "rows": [np.ones(1), np.zeros(1)],
        "span": slice(2, 9),
    }
    assert repr(restore(fresh(), through_a_file(capture(used)))) == repr(used)
    nan = torch.tensor(torch.nan)
    assert equal(nan, nan.clone()) and not equal(nan, torch.tensor(1.0))


@lab.register
class Shuffled(torch.nn.Sequential):
    """Its order is drawn, a gate that starts shut hides that, and a hook doubles its output."""

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.order, self.gate = torch.randperm(8).tolist(), torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x + (self.gate > 0.5) * self.gate * x[..., self.order]

    def __init__(self, options, inputs):
        super().__init__(torch.nn.Linear(inputs.shape[0], 8), self.Gated())
        self.register_forward_hook(lambda module, given, output: 2 * output)


@torch.no_grad()
def test_each_session_runs_and_saves_its_own_module_with_what_it_drew_and_its_hooks():
    group, other = (start("DQN", {"name": "CartPole-v1"} | RAW, rows, net={"type": "Shuffled"}) for rows in (5, [9]))
    actor, obs = group.agent.algorithm.actor, torch.ones(5, 1, 4)
    for model in actor.stack.models:
        model.body[1].gate.fill_(1)
    for row, outputs in enumerate(actor(obs)):
        (model,) = actor.models(row)
        torch.testing.assert_close(outputs, model.output(model.body(obs[row])))
        other.agent.load_weights(0, through_a_file(group.policy(row)))
        torch.testing.assert_close(other.agent.algorithm.actor(obs[:1])[0], outputs)


def test_a_constant_as_long_as_the_sessions_stays_whole_in_one_sessions_round():
    class Costly(lab.Reinforce):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.costs, self.seen = torch.tensor([1.0, 5.0]), set()

        def advantages(self, rollout):
            self.seen.add((len(rollout.steps.reward), *self.costs.tolist()))
            return super().advantages(rollout)

    assert (1, 1, 5) in advance(start(lab.register(Costly).__name__), 100).agent.algorithm.seen


def mean_squares(x):
    return x * x


@lab.register
class Switching(lab.DQN):
    """From frame 10 on, much of it is not as it was built."""

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.stages, self.huber, self.weight = (
            [Tally(), Tally()],
            torch.nn.HuberLoss(),
            torch.nn.Parameter(torch.ones(1)),
        )
        self.stage, self.phase, self.loss, self.early, self.sessions = self.stages[0], self.warm, abs, 1, setup.sessions

    def warm(self):
        return "warm"

    def main(self):
        return "main"

    def observe(self, transition):
        if self.frame == 10:
            self.stage, self.phase, self.loss = self.stages[1], self.main, mean_squares
            self.options, self.dice = self.options.model_copy(update={"gamma": 0.5}), np.random.default_rng(0)
            self.counts, self.table = defaultdict(int), np.zeros(1, [("n", "i4"), ("x", "f4")])
            del self.early
        if self.frame >= 10:
            self.counts[self.dice.integers(99).item()] += 1
            self.table["n"] += 1
        self.stage.add()
        self.huber.delta *= 0.9
        with torch.enable_grad():
            self.weight.sum().backward()
        return super().observe(transition)

    def seen(self):
        tied = [stage.steps for stage in self.stages], self.stage is self.stages[1], self.phase(), self.loss(-3)
        return *tied, self.options.gamma, self.counts, self.table.tolist(), self.huber.delta, self.weight.grad.item()


def test_what_was_swapped_tied_or_made_later_is_so_again_at_a_resume_and_in_a_policy():
    whole, resumed, policy = (start(hasty("Switching"), sessions=rows) for rows in (2, 2, 1))
    resumed.start(through_a_file(advance(whole, 15).state_dict()))
    ours, theirs = (advance(group, 15).agent.algorithm for group in (resumed, whole))
    assert ours.seen() == theirs.seen() and ours.seen()[:5] == ([9, 21], True, "main", 9, 0.5)
    assert not hasattr(ours, "early")
    policy.agent.take_learned(through_a_file(whole.policy(1))["attributes"])
    assert policy.agent.algorithm.seen() == theirs.seen() and policy.agent.algorithm.sessions == 1


@lab.register
class Wandering(lab.DQN):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.array, self.tensor, self.text, self.bonus = np.zeros(4), torch.zeros(2, 4), io.StringIO(), None
        self.near, self.close = self.array[:2], self.tensor[:, 0]
        self.lines = open(__file__)  # noqa: SIM115, PTH123

    def after_step(self, before):
        if self.frame == 10:
            self.near, self.close, self.__class__ = self.array[2:], self.tensor[:, 3], Wandered
        self.near += 1
        self.close += 1
        self.text.write(self.lines.readline()[:1])


class Wandered(Wandering):
    pass


def test_views_files_and_the_class_are_as_they_were_at_a_resume():
    whole, resumed = (start(hasty("Wandering")) for _ in range(2))
    resumed.start(through_a_file(advance(whole, 15).state_dict()))
    for algorithm in (advance(group, 15).agent.algorithm for group in (resumed, whole)):
        assert (algorithm.array.tolist(), algorithm.tensor[1].tolist()) == ([1, 1, 21, 21], [1, 0, 0, 21])
        assert type(algorithm) is Wandered and algorithm.text.getvalue().startswith('"\niiiiiifff')
        assert len(algorithm.text.getvalue()) == 22
        algorithm.lines.close()


@pytest.mark.parametrize("made_again", [True, False])
def test_a_lambda_that_came_later_has_to_come_again(made_again):
    first, second = (start(hasty("DQN")) for _ in range(2))
    advance(first, 12).agent.algorithm.bonus = lambda: 9
    second.start(through_a_file(first.state_dict()))
    second.verify()  # it has had no chance yet
    if made_again:
        second.agent.algorithm.bonus = lambda: 9
    with nullcontext() if made_again else pytest.raises(lab.RunError, match=r"DQN\.bonus had come to hold a function"):
        advance(second, 8).verify()


def test_a_module_that_came_later_is_never_dropped_in_silence():
    first, second = start("DQN"), start("DQN")
    first.agent.algorithm.model = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"DQN\.model had come to hold a Linear that __init__ did not put there"):
        second.start(through_a_file(first.state_dict()))


def test_a_lambda_that_was_made_again_with_other_defaults_is_never_dropped_in_silence():
    class Staged(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.enter(0)

        def enter(self, stage):
            self.bonus = lambda scale=stage: scale

    first, second = (start(lab.register(Staged).__name__) for _ in range(2))
    first.agent.algorithm.enter(0)
    second.start(through_a_file(first.state_dict()))
    first.agent.algorithm.enter(1)
    with pytest.raises(ValueError, match=r"Staged\.bonus had come to hold another function"):
        second.start(through_a_file(first.state_dict()))


def tables():
    days = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", name="day")
    columns = {
        "n": [1, 2, 3],
        "text": ["a", None, "c"],
        "some": pd.array([1, None, 3]),
        "when": days,
        7: [[1], [2], [3]],
    }
    columns |= {"kind": pd.Categorical(["z", "a", "z"], ["z", "a"], ordered=True), "naive": days.tz_localize(None)}
    table = pd.DataFrame(columns, days)
    return table, table.set_index(["text", "n"]), table.reset_index().iloc[:0], table.iloc[1], table.n.to_period("D")


@pytest.mark.filterwarnings("ignore:Converting to Period")
@pytest.mark.parametrize("index", range(5))
def test_a_table_comes_back_with_its_types_and_its_index(index):
    table = tables()[index]
    same = pd.testing.assert_frame_equal if table.ndim == 2 else pd.testing.assert_series_equal
    same(restore(None, through_a_file(capture(table))), table)


@pytest.mark.parametrize("arguments", [(), (5,), (-2, 3), (0.5, 0.25)])
def test_a_count_goes_on_where_it_was(arguments):
    next(count := itertools.count(*arguments))
    again = restore(None, through_a_file(capture(count)))
    assert [next(again), next(again)] == [next(count), next(count)]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="itertools no longer shows its state")
@pytest.mark.parametrize("taken", [1, 5])
def test_an_iterator_over_numbers_or_text_goes_on_where_it_was(taken):
    numbers = itertools.count(2, 3), iter(np.arange(7)), enumerate(reversed(range(9))), itertools.chain([1], (2, 3))
    for iterator in (itertools.cycle(["easy", "hard", "mad"]), *numbers):
        list(itertools.islice(iterator, taken))
        again = restore(None, through_a_file(capture(iterator)))
        assert list(itertools.islice(again, 6)) == list(itertools.islice(iterator, 6))
    with pytest.raises(Unsavable):  # its items would be copies
        capture(itertools.cycle([Tally()]))


def test_an_object_without_attributes_comes_back():
    class Marker:
        pass

    assert [type(x).__name__ for x in restore(None, through_a_file(capture([Marker()])))] == ["Marker"]


@lab.register
class Lazy(lab.DQN):
    def update(self, batch):
        self.model = getattr(self, "model", None) or torch.nn.Linear(1, 1)
        return super().update(batch)


def test_a_module_that_an_update_makes_is_refused_before_training(tmp_path):
    with pytest.raises(lab.SpecError, match=r"agent\.algorithm: Lazy\.model had come to hold a Linear.*in __init__"):
        lab.run(small_spec("Lazy"), data_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
