"""Sessions that pass through checkpoint files end, bit for bit, where unbroken ones do."""

import contextlib
from collections import deque

import numpy as np
import pytest
import torch
from resume_kit import ENV_FILE, built_in, plain, small_spec
from torch import nn

import lab
from lab.core import registry
from lab.core.state import Stateful
from lab.env.array import ArrayAdapter
from lab.env.parallel import Helpers
from lab.spec.resolve import resolve
from lab.store.checkpoints import Checkpoints
from lab.store.logs import Report
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*starts afresh")]
NORMALISED = {"env.normalize_obs": True, "env.normalize_reward": True}


@pytest.fixture(autouse=True)
def as_in_a_worker():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def new_group(spec, saved=None, **settings):
    group = SessionGroup(spec, spaces_of(spec), range(spec.meta.max_session), compiled=True, **settings)
    group.start(saved)
    return group


def through_a_file(group, folder, **settings):
    checkpoints = Checkpoints(folder, 0)
    checkpoints.save(group.frame, {"group": group.state_dict()})
    group.envs.close()
    return new_group(group.spec, checkpoints.load(pytest.fail)["group"], **settings)


def train(raw, folder, breaks=(), **settings):
    """The rows, and all that a last checkpoint would hold."""
    group, events = new_group(resolve(raw)), []
    while not group.finished:
        due = group.step()
        if group.frame in breaks:
            group = through_a_file(group, folder, **settings)
            assert not group.envs.inexact
        if due and not group.finished:
            events += group.report()
    events += group.report("done")
    assert [session.status for session in group.sessions] == ["done"] * len(group.sessions)
    rows = [(e.session, e.frame, e.kind, e.values | {"wall_t": 0}) for e in events if isinstance(e, Report)]
    with contextlib.closing(group.envs):
        return group, rows, plain(group.state_dict() | {"elapsed": 0})


def assert_resumes_exactly(raw, folder, breaks=(6, 74, 120, 178), **settings):
    group, rows, state = train(raw, folder)
    _, resumed_rows, resumed_state = train(raw, folder, breaks, **settings)
    assert len(list(folder.glob("checkpoint/*.pt"))) == 2
    assert resumed_rows == rows
    assert resumed_state == state
    assert group.spec.net is None or group.agent.algorithm.opt_steps.all()
    return group


def kinds_of_action():
    for name in built_in("algorithm"):
        for kind, env in (("Discrete", "CartPole-v1"), ("Box", "Pendulum-v1")):
            if kind in registry.components("algorithm")[name].kinds_of_action():
                yield name, env


@pytest.mark.parametrize(("algorithm", "env"), list(kinds_of_action()))
def test_every_algorithm_resumes_exactly(algorithm, env, tmp_path):
    offline = {"env.normalize_reward": False, "agent.memory.batch_size": 2} if "BC" in algorithm else {}
    assert_resumes_exactly(small_spec(algorithm, env, NORMALISED | {"env.array_env": False} | offline), tmp_path)


VARIANTS = {
    "priorities and n-step": ("DQN", {"agent.memory": {"name": "PrioritizedReplay", "n_step": 3, "use_cer": True}}),
    "frame stack": ("DQN", {"env.frame_op": "concat", "agent.net.update_type": "replace"}),
    "window": ("DQN", {"agent.net": {"type": "RecurrentNet", "seq_len": 3}}),
    "LSTM state": ("PPO", {"agent.net": {"type": "RecurrentNet", "cell_type": "LSTM"}} | NORMALISED),
    "GRU state": ("A2C", {"agent.net.type": "RecurrentNet"}),
    "whole episodes": ("A2C", {"agent.memory.name": "OnPolicyReplay", "agent.algorithm.training_frequency": 2}),
    "elite episodes": ("Reinforce", {"agent.memory": {"name": "OnPolicyCrossEntropy", "cross_entropy": 0.5}}),
    "value normaliser": ("PPO", {"agent.algorithm.normalize_v_targets": True}),
    "batch and spectral norm": ("SAC", {"agent.net.batch_norm": True, "agent.algorithm.spectral_norm": True}),
    "Lookahead": ("TD3", {"agent.net.optim_spec.name": "Lookahead"}),
    "held noise and resets": ("TQC", {"agent.algorithm.use_sde": True, "agent.algorithm.reset_frequency": 100}),
    "rate schedule": ("PPO", {"agent.net.lr_scheduler_spec.name": "LinearToZero"}),
    "no evaluation": ("PPO", {"meta.eval.episodes": 0}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_that_carry_state_resume_exactly(variant, tmp_path):
    algorithm, changes = VARIANTS[variant]
    assert_resumes_exactly(small_spec(algorithm, None, changes), tmp_path)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Dropping(nn.Sequential, lab.Net):
    def __init__(self, options, inputs):
        super().__init__(nn.Linear(inputs.shape[0], 8), nn.Dropout(0.5), Noise(), nn.ReLU())


def test_dropout_and_noise_while_acting_resume_exactly(tmp_path):
    lab.register(Dropping)
    group = assert_resumes_exactly(small_spec("DQN", None, {"agent.net.type": "Dropping"}), tmp_path)
    assert [method.draws for method in group.agent.algorithm.actor.stack.methods.values()] == [(True, True)]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_array_envs_resume_exactly(env, tmp_path):
    spec = small_spec("PPO", env, {"env.num_envs": 8, "env.max_frame": 640})
    assert isinstance(assert_resumes_exactly(spec, tmp_path, (8, 200, 464)).envs.pool.adapters[0], ArrayAdapter)


@pytest.mark.parametrize(
    ("env", "needs"),
    [
        ("Taxi-v4", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
        ("FrozenLake-v1", "gymnasium"),
        ("LunarLander-v3", "Box2D"),
        ("Hopper-v5", "mujoco"),
        ("Ant-v5", "mujoco"),
    ],
)
def test_other_envs_resume_exactly(env, needs, tmp_path, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log there
    assert_resumes_exactly(small_spec("PPO", env, {"meta.max_session": 1}), tmp_path, (74, 178))


def test_a_box2d_env_that_keeps_its_world_resumes_exactly(tmp_path):
    pytest.importorskip("Box2D")
    changes = {"env.max_t": 120, "env.max_frame": 1200, "meta.eval.episodes": 0}
    assert_resumes_exactly(small_spec("Random", "BipedalWalker-v3", changes), tmp_path, range(220, 1200, 240))


def test_sticky_atari_resumes_exactly_within_games_and_after_they_end(tmp_path):
    pytest.importorskip("ale_py")
    changes = {"env.max_t": None, "env.num_envs": 1, "env.max_frame": 600, "env.image_downsize": [8, 8]}
    changes |= {"meta.max_session": 1, "meta.eval": {"frequency": 600, "episodes": 1, "max_t": 10}}
    group = assert_resumes_exactly(small_spec("PPO", "ALE/Breakout-v5", changes), tmp_path, (50, 330, 560))
    assert group.sessions[0].episodes >= 2


def test_envs_may_move_to_other_processes_on_resuming(tmp_path):
    with contextlib.closing(Helpers(1, [])) as helpers:
        assert_resumes_exactly(small_spec("PPO", None, {"env.array_env": False}), tmp_path, (74, 178), helpers=helpers)


def test_schedules_go_on_from_where_they_stopped(tmp_path):
    decay = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.1, "end_step": 1000}
    group = new_group(resolve(small_spec("DQN", None, {"agent.algorithm.explore_var_spec": decay})))
    while group.frame < 600:
        group.step()
    assert through_a_file(group, tmp_path).agent.report([0])[0]["explore_var"] == pytest.approx(0.46)


def test_an_env_that_does_not_repeat_starts_a_new_episode_and_the_old_one_is_truncated(tmp_path):
    group = new_group(resolve(small_spec("DQN", "troubled_env:Unrepeatable", {"meta.imports": [str(ENV_FILE)]})))
    for _ in range(3):
        group.step()
    group = through_a_file(group, tmp_path)
    assert group.envs.inexact
    assert group.envs.first.all()
    assert not group.envs.scores.any()
    group.step()
    ring = group.agent.algorithm.memory.ring
    assert ring.at("truncated", 2).all()


def test_a_checkpoint_of_other_nets_is_refused():
    saved = new_group(resolve(small_spec())).state_dict()
    with pytest.raises(ValueError, match="other sizes"):
        new_group(resolve(small_spec("DQN", None, {"agent.net.hid_layers": [9]})), saved)


class Notebook(Stateful):
    def __init__(self):
        self.recent, self.steps, self.total = deque(maxlen=2), [], np.zeros(2, np.int64)


def test_a_components_own_attributes_come_back():
    used, fresh = Notebook(), Notebook()
    used.recent += [np.array([1]), np.array([2])]
    used.total = used.total + 0.5
    fresh.load_state_dict(used.state_dict())
    fresh.recent.append(np.array([3]))
    assert [item.tolist() for item in fresh.recent] == [[2], [3]]
    assert fresh.total.tolist() == [0.5, 0.5]


def test_a_list_that_cannot_be_saved_is_refused_by_name():
    used = Notebook()
    used.steps.append(object())
    with pytest.raises(lab.SpecError, match=r"Notebook\.steps holds a value of type object, which a checkpoint cannot"):
        used.state_dict()
