"""`check` makes real updates, and sizes that cannot work are refused from a measured one."""

import inspect
import json

import numpy as np
import psutil
import pytest
import torch
from group_kit import DISCRETE, LEARNERS, raw_spec

import lab
from lab.cli import main
from lab.core.processes import apart, process_context
from lab.spec.resolve import resolve
from lab.train import footprint, resources
from lab.train.checks import check, spaces_of
from lab.train.footprint import BUDGET_BYTES
from lab.train.rehearsal import rehearse

LONG = {"name": "CartPole-v1", "max_frame": 1e7}
forks = pytest.mark.skipif(process_context().get_start_method() != "fork", reason="needs a process to itself")


def typo(batch):
    return batch.no_such_field


def with_typo(base, method, late=False):
    def broken(self, *arguments):
        return typo(arguments[-1]) if self.frame > 5e6 or not late else getattr(base, method)(self, *arguments)

    return lab.register(type("Mistyped", (base,), {method: broken, "__module__": __name__})).__name__


def checked(tmp_path, capsys, spec):
    (path := tmp_path / "spec.json").write_text(json.dumps({"mine": spec}))
    status = main([str(path), "check"])
    assert [file.name for file in tmp_path.iterdir()] == ["spec.json"]
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("base", "method", "keys", "env"),
    [
        (lab.PPO, "policy_loss", {"time_horizon": 1e4}, {"num_envs": 16}),
        (lab.DQN, "q_target", {"training_start_step": 1e6, "training_frequency": 1e5}, {}),
        (lab.TD3, "policy_loss", {"policy_delay": 50}, {"name": "Pendulum-v1"}),
        (lab.Reinforce, "policy_loss", {}, {"name": "MountainCar-v0", "max_t": 1e5}),
        (lab.SIL, "imitation_losses", {}, {}),
        (lab.ACER, "q_loss", {}, {}),
        (lab.BC, "policy_loss", {}, {}),
        (lab.DQN, "q_loss", "late", {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_check_names_the_line_of_a_variant_that_fails_in_an_update(base, method, keys, env, tmp_path, capsys):
    spec = raw_spec(base.__name__, LONG | env)
    spec["agent"]["algorithm"] = {"name": with_typo(base, method, keys == "late"), **({} if keys == "late" else keys)}
    status, out, error = checked(tmp_path, capsys, spec)
    line = inspect.getsourcelines(typo)[1] + 1
    assert (status, out, error.count("error:"), "Traceback" in error) == (2, "", 1, False)
    assert "Mistyped failed in a trial update: AttributeError" in error
    assert f"'no_such_field' (test_train_rehearsal.py, line {line})" in error


def test_check_rehearses_each_cell_of_a_study(tmp_path, capsys):
    variants = {"sound": {}, "broken": {"agent.algorithm.name": with_typo(lab.DQN, "q_target")}}
    status, _, error = checked(tmp_path, capsys, raw_spec("DQN") | {"study": {"variants": variants}})
    assert status == 2 and "broken" in error and "no_such_field" in error


@pytest.mark.filterwarnings("error::lab.SpecWarning")
@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_is_rehearsed_and_measured(algorithm):
    spec = resolve(raw_spec(algorithm, "CartPole-v1" if algorithm in DISCRETE else "Pendulum-v1"))
    rehearse(spec, spaces := spaces_of(spec))  # it warns if it made no update
    measured = footprint.measure(spec, spaces)
    assert measured.nets >= 4 * measured.parameters > 16_000
    assert 4 * 4000 < measured.update < 1e7  # from one gradient of the smallest net


def test_check_says_when_it_saw_no_update(tmp_path, capsys):
    idle = lab.register(type("Idle", (lab.DQN,), {"observe": lambda *_: False, "__module__": __name__}))
    with pytest.warns(lab.SpecWarning, match="Idle made no update in a short trial"):
        rehearse(spec := resolve(raw_spec(idle.__name__, LONG | {"max_frame": 100})), spaces_of(spec))


def test_an_update_is_measured_by_its_batch_whatever_the_rollout_and_the_device(monkeypatch):
    def update_bytes(rows, **keys):
        algorithm = {"name": "PPO", "time_horizon": 4096, "minibatch_size": rows} | keys
        spec = resolve(raw_spec(algorithm, LONG, net={"hid_layers": [128]}))
        return footprint._measure(spec, spaces_of(spec)).update

    layer = 4096 * 128 * 4
    real = update_bytes(4096)
    assert 3 * layer < real < 6 * layer and update_bytes(64) < 2.5 * layer  # two nets' activations, and a gradient
    monkeypatch.setattr(footprint, "ROLLOUT_BYTES", 2**17)
    assert update_bytes(409_600, time_horizon=409_600) == pytest.approx(100 * real, rel=0.02)
    monkeypatch.setattr("lab.core.processes.process_context", lambda: torch.multiprocessing.get_context("spawn"))
    assert update_bytes(4096) == real  # on meta


class Looping(lab.DQN):
    class Options(lab.DQN.Options):
        repeats: int = 1

    def train(self, batch):
        for _ in range(self.options.repeats):
            metrics = self.optimize(self.update, batch)
        return metrics


@forks
@pytest.mark.parametrize(
    ("algorithm", "agent", "message"),
    [
        ({"name": "QRDQN", "quantiles": 1e5}, {}, r"algorithm\.quantiles: one session needs 10,240\.\d GB"),
        ({"name": "Rainbow", "atoms": 1e9}, {}, r"algorithm\.atoms: one session needs"),
        ({"name": "DQN", "training_start_step": 1e6, "training_iter": 1e8}, {}, r"training_iter: .* not finish"),
        ({"name": "SIL", "training_batch_iter": 1e8}, {}, r"training_batch_iter: .* not finish"),
        ({"name": "ACER", "replay_ratio": 1e8}, {}, r"replay_ratio: .* not finish"),
        ({"name": "Looping", "repeats": 10**8}, {}, r"algorithm\.repeats: .* rounds of over 1,048,576 updates"),
        ({"name": "PPO", "training_epoch": 1e8}, {}, r"training_epoch: .*10,?000"),
        ("DQN", {"memory": {"batch_size": 2**20}, "net": {"hid_layers": [8192]}}, r"batch_size: one session needs"),
        ("PPO", {"net": {"type": "RecurrentNet", "rnn_hidden_size": 65_536}}, r"rnn_hidden_size: one session needs"),
        ("DQN", {"memory": {"max_size": 3e8}}, r"memory\.max_size: one session reserves .* GB.*ulimit -v"),
    ],
)
def test_a_size_that_cannot_work_is_refused_without_allocating_it(algorithm, agent, message, tmp_path, monkeypatch):
    import torch._dynamo  # noqa: F401  # which meta needs, and each child would import again

    lab.register(Looping)
    monkeypatch.setattr(resources, "usable_memory", lambda: 16e9)

    def refusal():
        before = psutil.Process().memory_info().rss
        with resources.allowing(8e9), pytest.raises(lab.SpecError, match=message):
            lab.run(raw_spec(algorithm, LONG, **agent), data_dir=tmp_path)
        resource = pytest.importorskip("resource")
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return 1024 * max(peaks) - before

    assert apart(refusal, "the test") < 3 * BUDGET_BYTES  # building may take one, and the round another
    assert not list(tmp_path.iterdir())


@forks
@pytest.mark.parametrize("freed", [0, 7000])
def test_sessions_that_cannot_reserve_their_replays_together_take_turns(freed):
    def groups():
        blocks = [np.empty(60_000, np.uint8) for _ in range(freed + 3)]
        del blocks[:freed]  # the heap keeps their room, and a replay that fits there takes no new address space
        with resources.allowing(2e9):
            return check(resolve(raw_spec("DQN", memory={"max_size": 2e7})), cores=1)[1].groups

    assert apart(groups, "the test") == [[0, 1], [2, 3]]


class AveragedLoss(lab.PPO):
    def policy_loss(self, policy, ratio, batch):
        return super().policy_loss(policy, ratio, batch).mean()


class PooledAdvantage(lab.PPO):
    def policy_loss(self, policy, ratio, batch):
        return -ratio * (batch.advantage - batch.advantage.mean())


class PooledReward(lab.DQN):
    def q_target(self, batch):
        return super().q_target(batch) - batch.reward.mean()


class NotFiniteAlone(lab.DQN):
    def q_target(self, batch):
        centred = batch.reward - batch.reward.mean(1, keepdim=True)
        return super().q_target(batch) + centred / centred.std(1, keepdim=True)  # 0 / 0 where all rewards are equal


def of_class(algorithm, **meta):
    return {"agent": {"algorithm": {"name": algorithm}}, "env": {"name": "CartPole-v1"}, "meta": meta}


def test_an_averaged_loss_is_named_with_the_rule_that_it_breaks(tmp_path, capsys):
    status, _, said = checked(tmp_path, capsys, of_class(lab.register(AveragedLoss).__name__))
    assert status == 2 and "policy_loss is a single number" in said and "leave out .mean()" in said


@pytest.mark.parametrize("algorithm", [PooledAdvantage, PooledReward])
def test_an_algorithm_that_mixes_sessions_is_refused_before_training_unless_it_has_only_one(algorithm, tmp_path):
    with pytest.raises(lab.SpecError, match=r"lets one session change what another learns.*keepdim"):
        lab.run(of_class(algorithm), data_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    assert lab.load_spec(of_class(algorithm, max_session=1))["meta"]["max_session"] == 1


def test_a_sessions_own_nan_is_not_taken_for_its_neighbours():
    assert lab.load_spec(of_class(NotFiniteAlone))["meta"]["max_session"] == 4
