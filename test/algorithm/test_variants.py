"""Users' variants: the shipped examples, and algorithms with heads, distributions and nets of their own."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
import variant_kit
from group_kit import advance, hasty, raw_spec, start, weights

import lab
from lab.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
SHIPPED = {
    "kl_ppo": "KLPPO",
    "munchausen_dqn": "MunchausenDQN",
    "mean_sac": "MeanSAC",
    "awr": "AWR",
    "rnd_ppo": "RNDPPO",
}
OWN = {
    "QuantileDQN": "CartPole-v1",
    "TruncatedSAC": "Pendulum-v1",
    "LogisticPPO": "Pendulum-v1",
    "ModelDQN": "CartPole-v1",
    "RNDPPO": "CartPole-v1",
}
SMALL = {"hid_layers": [8]}


@pytest.fixture(scope="module", autouse=True)
def examples():
    for name in SHIPPED:
        lab.load_spec(EXAMPLES / "variants.json", name)


@pytest.mark.parametrize("name", SHIPPED)
def test_an_example_imports_only_lab_and_a_variant_fits_25_lines(name):
    source = (EXAMPLES / f"{name}.py").read_text("utf-8")
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert list(map(ast.unparse, imports)) == ["import lab"]
    assert len(source.splitlines()) <= 25 or name in ("awr", "rnd_ppo")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*SHIPPED.values(), "QuantileDQN"])
def test_it_passes_the_probes(algorithm):
    lab.testing.check_probes(algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sorted({*SHIPPED.values(), *OWN}))
def test_its_sessions_never_touch(algorithm):
    lab.testing.check_isolation(algorithm)


def test_a_variants_own_metric_is_not_overwritten_by_a_schedule_of_its_name(tmp_path):
    class OwnRate(lab.DQN):
        def update(self, batch):
            return super().update(batch) | {"explore_var": torch.full((self.setup.sessions,), 7.0)}

    spec = {"env": {"name": "CartPole-v1", "max_frame": 300}, "agent": {"algorithm": hasty("DQN") | {"name": OwnRate}}}
    assert lab.run(spec | {"name": "own"}, data_dir=tmp_path).train["explore_var"].iloc[-1] == 7


@pytest.mark.parametrize(("pessimism", "same"), [(1, True), (0, False)])
def test_a_replaced_target_is_the_one_that_is_learned_from(pessimism, same):
    ours, parent = (
        weights(advance(start(hasty(block), "Pendulum-v1", net=SMALL), 20))
        for block in ({"name": "MeanSAC", "pessimism": pessimism}, "SAC")
    )
    assert torch.allclose(ours, parent, atol=1e-6) == same


def test_an_extra_net_learns_at_its_own_rate_and_one_without_an_optimiser_never():
    def moves(rate):
        block = hasty({"name": "RNDPPO", "student_optim_spec": {"name": "Adam", "lr": rate}})
        group = start(block, net=SMALL)
        nets = group.agent.algorithm.teacher, group.agent.algorithm.student
        before = [net.stack.params.clone() for net in nets]
        advance(group, 8)
        return [float((net.stack.params - old).abs().max()) for net, old in zip(nets, before, strict=True)]

    assert moves(0.1) + moves(0.001) == pytest.approx([0, 0.1, 0, 0.001], rel=0.01)  # Adam's first step is its rate


def test_a_heads_own_parameters_are_trained_for_each_session():
    actor = advance(start(hasty("QuantileDQN"), net=SMALL), 20).agent.algorithm.actor
    first, second = (actor.models(row)[0].heads["policy"].spread for row in (0, 1))
    assert not torch.equal(first, second)
    assert not torch.equal(first, torch.ones(variant_kit.ATOMS))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OWN)
def test_own_parts_resume_exactly_and_export(algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    imports = [variant_kit.__file__, str(EXAMPLES / "rnd_ppo.py")]
    meta = {"imports": imports, "max_session": 2, "log_frequency": 20, "eval": {"episodes": 0}, "compile": True}
    spec = raw_spec(hasty(algorithm), {"name": OWN[algorithm], "max_frame": 120}, meta, net=SMALL)
    whole = lab.run(spec, data_dir=tmp_path)
    stopped = lab.run(spec, data_dir=tmp_path, callback=lambda report: report.frame < 60)
    assert stopped.train.frame.max() < 120
    assert lab.resume(stopped.path).train.drop(columns="wall_t").equals(whole.train.drop(columns="wall_t"))
    policy = lab.load_policy(stopped.path, session=0, which="last")
    obs = np.random.default_rng(0).normal(size=(20, 4 if "Cart" in OWN[algorithm] else 3)).astype(np.float32)
    assert main([str(stopped.path / "t0/s0/last.pt"), "export"]) == 0
    [file] = stopped.path.rglob("*.pt2")
    exported = torch.export.load(file).module()(torch.from_numpy(obs))
    np.testing.assert_allclose(exported.detach(), [policy.act(each) for each in obs], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OWN)
def test_own_parts_go_through_a_packed_search_as_they_train_alone(algorithm, tmp_path, monkeypatch, shared_ray):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    meta = {"imports": [variant_kit.__file__, str(EXAMPLES / "rnd_ppo.py")], "max_session": 2, "compile": True}
    meta |= {"log_frequency": 40, "search_pack": 2, "search_retrain": 0, "eval": {"episodes": 1, "max_t": 10}}
    spec = raw_spec(hasty(algorithm), {"name": OWN[algorithm], "max_frame": 80}, meta, net=SMALL)
    run = lab.run(spec | {"search": {"agent.net.optim_spec.lr__grid_search": [1e-3, 1e-2]}}, "search", tmp_path)
    alone = lab.run(lab.load_spec(run.path / "t1/spec.json"), data_dir=tmp_path).train
    slow, fast = (rows.drop(columns=["wall_t", "trial"]).to_numpy() for _, rows in run.train.groupby("trial"))
    np.testing.assert_allclose(fast, alone.drop(columns=["wall_t", "trial"]), rtol=1e-2, atol=1e-4)
    assert (run.status, run.errors) == ("done", []) and not np.allclose(slow, fast, equal_nan=True)


def test_a_head_for_each_action_must_lead_with_the_actions():
    @lab.register
    class Misshapen(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            setup.nets.critic(lab.Head(7, per_action=True))

    with pytest.raises(lab.SpecError, match="discrete choices as its first axis"):
        start("Misshapen")
