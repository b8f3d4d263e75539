"""Several trials in one batch: each learns as it would alone, and can leave or join at a checkpoint."""

import module_kit
import numpy as np
import pydash
import pytest
import torch
from group_kit import LEARNERS, advance, assert_close, hasty, raw_spec, weights

import lab
from lab.core.options import Options, per_row_keys
from lab.core.row_values import RowNumber, RowsDiffer
from lab.core.state import capture, restore
from lab.spec.load import spec_from_dict, with_values
from lab.spec.packing import pack_key
from lab.train.checks import check, spaces_of
from lab.train.group import SessionGroup

STEPS = 24
FALLING = {"name": "linear_decay", "start_val": 0.3, "end_val": 0.1}
SGD = {"name": "SGD", "lr": 0.01, "momentum": 0.5, "weight_decay": 0.1}
CASES = {
    **{name: (name, {}) for name in LEARNERS},
    "continuous SAC": ("SAC", {"env.kwargs.kind": "Box", "agent.algorithm.target_entropy": -0.5}),
    "fixed alpha": ("SAC", {"agent.algorithm.fixed_alpha": 0.2, "agent.algorithm.entropy_penalty_coef": 0.5}),
    "prioritised": ("DQN", {"agent.memory": {"name": "PrioritizedReplay", "n_step": 3}, "env.normalize_reward": True}),
    "stacked": ("DDQN", {"env.frame_op": "concat", "env.normalize_obs": True, "agent.memory.max_size": 24}),
    "recurrent": (
        "PPO",
        {
            "agent.net": {"type": "RecurrentNet", "optim_spec": SGD, "rnn_hidden_size": 8},
            "agent.algorithm.clip_vloss": True,
        },
    ),
    "a user's module": (
        "PPO",
        {
            "agent.net": {"type": "Around", "modules": ["residual", "dropout", "BatchNorm", "SDPA"], "optim_spec": SGD},
            "env.frame_op": "stack",
            "env.frame_op_len": module_kit.T,
        },
    ),
    "early stop": ("PPO", {"agent.algorithm.target_kl": 1e-5, "agent.net.clip_together": True}),
    "hindsight": ("DQN", {"env.name": "goal_envs:Line", "env.kwargs": {}, "agent.memory": "HindsightReplay"}),
    "continuous Stride": ("Stride", {"env.kwargs.kind": "Box"}),
    "no target noise": ("TD3", {"agent.algorithm.target_noise": 0.0}),
    "OU noise": ("TD3", {"agent.algorithm.action_noise": "ornstein_uhlenbeck"}),
    **{
        name: ("A2C", {"agent.net.optim_spec": {"name": name, "lr": 0.003, "weight_decay": 0.1}})
        for name in ("Adam", "AdamW", "RAdam", "RMSprop", "Lookahead", "Adagrad")
    },
}


def base_spec(algorithm, changes=None):
    kind = "Box" if algorithm in ("DDPG", "TD3", "TQC", "TD3BC") else "Discrete"
    env = {"name": "lab.testing.tasks:WanderEnv", "kwargs": {"kind": kind}, "num_envs": 2, "max_frame": 80}
    net = {"hid_layers": [8], "optim_spec": SGD, "clip_grad_val": 0.5, "lr_scheduler_spec": {"name": "LinearToMin"}}
    raw = raw_spec(hasty(algorithm), env | {"reward_scale": 2.0}, {"log_frequency": 1}, net=net)
    return spec_from_dict(raw, changes)


def row_paths(block, at):
    for key in per_row_keys(type(block)):
        value = getattr(block, key)
        if isinstance(value, Options) and not value.varies_whole:
            yield from row_paths(value, f"{at}.{key}")
        else:
            yield f"{at}.{key}", value


def unlike(spec):
    """With another value for every key that may have one."""
    parts = {part: getattr(spec, part) for part in ("algorithm", "memory", "net")}
    blocks = [(f"agent.{part}", block) for part, choice in parts.items() for block in (choice.options, choice.added)]
    values = {"meta.seed": 5}
    for path, value in (item for at, block in (*blocks, ("env", spec.env)) for item in row_paths(block, at)):
        if isinstance(value, Options):
            values[path] = FALLING if isinstance(value, lab.Schedule) else {"name": "CosineAnnealingLR"}
        elif isinstance(value, float | tuple):
            values[path] = np.where(value, 0.7 * np.array(value), 0.05).tolist()
    return with_values(spec, values)


def started(specs, saved=None, **settings):
    group = SessionGroup(dict(enumerate(specs)), spaces_of(specs[0]), [0, 1], **settings)
    group.start(saved and group.joined(saved))
    return group


def states(group):
    return [capture(restore(None, state)) for _, state in group.trial_states()]  # copies


def logged(group):
    return [row.values | {"wall_t": 0} for row in group.report() if row.kind == "train"]


@pytest.mark.parametrize("case", CASES)
def test_a_trial_learns_as_it_would_alone_and_can_leave_and_rejoin(case):
    first = base_spec(*CASES[case])
    first = with_values(first, {"meta.eval.episodes": 0})
    specs = [first, unlike(first)]
    assert pack_key(specs[0]) == pack_key(specs[1])
    pack = advance(started(specs), STEPS // 2)
    halfway = states(pack)
    ended, rows = weights(advance(pack, STEPS // 2)), logged(pack)
    rejoined = advance(started(specs, halfway), STEPS // 2)
    assert torch.equal(weights(rejoined), ended) and logged(rejoined) == rows
    alone = advance(started(specs[1:]), STEPS)
    assert_close(weights(alone), ended[2:], 2e-4)
    assert logged(alone) == [pytest.approx(row, rel=1e-2, abs=1e-4) for row in rows[2:]]
    assert_close(weights(advance(started(specs[:1], halfway[:1]), STEPS // 2)), ended[:2], 2e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize("case", ["PPO", "DQN", "fixed alpha", "OU noise", "ACER"])
def test_a_compiled_pack_gives_each_row_its_values(case):
    specs = [first := base_spec(*CASES[case]), unlike(first)]
    eager = weights(advance(started(specs), 12))
    assert_close(weights(advance(started(specs, compiled=True), 12)), eager, 2e-4)
    assert_close(weights(advance(started(specs[::-1], compiled=True), 12)), eager.roll(2, 0), 2e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"env.num_envs": 3},
        {"agent.net.hid_layers": [9]},
        {"agent.net.clip_grad_val": None},
        {"env.reward_scale": "sign"},
    ],
)
def test_shapes_and_switches_keep_trials_apart(changes):
    assert pack_key(base_spec("PPO")) != pack_key(base_spec("PPO", changes))


def test_a_value_schedule_changes_the_values_of_its_own_trial_from_its_frame_on():
    changes = [{"frame": 39, "values": {"agent.algorithm.gamma": 0.5, "agent.net.optim_spec.lr": 0.1}}]
    plain = base_spec("DQN", {"agent.net.lr_scheduler_spec": None})
    specs = [plain, with_values(plain, {"meta.value_schedule": changes})]
    pack = advance(started(specs), 20)
    assert_close(*weights(pack).chunk(2), 1e-6)
    changed = with_values(plain, changes[0]["values"])
    by_hand = advance(started([changed], states(pack)[1:]), 20)
    assert_close(weights(advance(pack, 20))[2:], weights(by_hand))
    assert_close(weights(pack)[:2], weights(advance(started([plain]), 40)))
    assert pack.agent.algorithm.actor.stepper.rate[:, 0].tolist() == [0.01, 0.01, 0.1, 0.1]


@pytest.mark.parametrize(("values", "message"), [({"env.num_envs": 4}, "changes a shape"), ({"env.x": 1}, "env.x")])
def test_a_value_schedule_that_cannot_be_followed_is_refused(values, message):
    with pytest.raises(lab.SpecError, match=rf"value_schedule\[0\].*{message}"):
        check(base_spec("PPO", {"meta.value_schedule": [{"frame": 9, "values": values}]}), here=True)


@pytest.fixture
def own():
    """An algorithm as the first release let users write one, but for one option that asks for rows."""

    class Own(lab.OffPolicy):
        class Options(lab.OffPolicy.Options):
            plain: float = 1.0
            weight: lab.PerRow[float] = 1.0

        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.actor, self.support = setup.nets.actor("q"), torch.arange(4.0)
            self.seen, self.notes = torch.zeros(setup.sessions, 1), [0] * setup.sessions

        def update(self, batch):
            self.seen += batch.reward.mean(1, keepdim=True)
            loss = self.options.weight * (lab.ops.pick(self.actor(batch.obs), batch.action) - batch.reward).square()
            self.descend(loss, self.actor)
            return {"loss": loss}

    return lab.register(Own, "OwnPacked")


def test_a_users_options_stay_plain_unless_they_ask_and_its_state_is_split_by_what_it_is(own):
    first = base_spec("OwnPacked")
    for path in ("gamma", "plain"):
        assert pack_key(with_values(first, {f"agent.algorithm.{path}": 0.5})) != pack_key(first)
    specs = [first, with_values(first, {"agent.algorithm.weight": 0.1, "agent.net.optim_spec.lr": 0.02})]
    algorithm = (pack := started(specs)).agent.algorithm
    advance(pack, 20)
    assert type(algorithm.options.gamma) is type(algorithm.setup.net.clip_grad_val) is float
    with pytest.raises(RowsDiffer):
        float(algorithm.setup.net.optim_spec.lr)
    second = states(pack)[1]["agent"]["algorithm"]
    assert second["support"].tolist() == [0, 1, 2, 3] and second["notes"] == [0, 0]  # as long as the rows, by chance
    assert torch.equal(second["seen"], algorithm.seen[2:])
    assert_close(weights(pack)[2:], weights(advance(started(specs[1:]), 20)))
    algorithm.support += algorithm.seen.sum()
    with pytest.raises(RowsDiffer, match=r"algorithm\.support does not lead"):
        states(pack)


def test_a_row_number_goes_with_the_first_axis_whatever_the_others_are():
    number, x = RowNumber(np.array([2.0, 3.0])), torch.ones(2, 2, 2)
    for result in (number * x, x * number, (x + 9).clamp(0, number), 1 / (x / number), np.ones((2, 2, 2)) * number):
        assert pydash.flatten_deep(result.tolist()) == [2] * 4 + [3] * 4
    assert ((1 - number) * torch.tensor(2.0) * x)[:, 0, 0].tolist() == [-2, -4]
    assert number > 1 and float(RowNumber(np.array([2.0, 2.0]))) == 2
    for misuse in (float, lambda n: bool(n > 2.5), lambda n: n * torch.ones(2), lambda n: x.add(x, alpha=n)):
        with pytest.raises(RowsDiffer):
            misuse(number)
