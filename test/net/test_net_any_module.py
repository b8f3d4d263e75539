"""Any torch module is batched, compiled, resumed, packed and exported, as the lab's own are."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from group_kit import RAW, advance, assert_close, hasty, raw_spec, weights
from module_kit import BATCHED, DRAWING, LOOPED, UNCOMPILED, T
from torch import nn

import lab
from lab.cli import main
from lab.compile.assembly import Assembly
from lab.ops.streams import Streams
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

pytestmark = pytest.mark.filterwarnings("error:meta.compile", "ignore:LSTM with projections")
STACKED = {"name": "Pendulum-v1", "frame_op": "stack", "frame_op_len": T, "num_envs": 3}
SGD = {"optim_spec": {"name": "SGD", "lr": 0.01}}


def started(net, compiled=True, sessions=(0, 1, 2), saved=None, algorithm="PPO", env=STACKED):
    net = {"type": "Around", "modules": [net]} if isinstance(net, str) else net
    spec = resolve(raw_spec(hasty(algorithm), env, net=net | SGD))
    group = SessionGroup(spec, spaces_of(spec), sessions, compiled=compiled)
    group.start(saved)
    return group


def programs(group):
    return [found.program for found in group.agent.updater.compiler.programs.values()]


def is_native(group):
    return len(programs(group)) > 1 and all([type(part) for part in one.parts] == [Assembly] for one in programs(group))


@pytest.mark.parametrize("name", [*BATCHED, "plain tensor", "spectral norm"])
def test_a_stacked_module_gives_the_outputs_gradients_and_buffers_of_torchs_own(name):
    net = started(name, False, env=STACKED | RAW).agent.algorithm.actor
    obs, pull = torch.randn(2, 3, 17, 3 * T, generator=torch.Generator().manual_seed(0))
    plain = [copy.deepcopy(net.models(row)[0]).train() for row in range(3)]
    grads = net.flatten(torch.autograd.grad((net(obs) * pull[..., :2]).sum(), net.leaves, materialize_grads=True))
    for row, model in enumerate(plain):
        loss = (model(x := obs[row].view(-1, T, 3))[0][0] * pull[row, :, :2]).sum()
        expected = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        assert_close(grads[row], torch.cat([grad.flatten() for grad in expected]), 1e-4)
        for ours, theirs in zip(net.models(row)[0].buffers(), model.buffers(), strict=True):
            assert_close(ours, theirs)
        with torch.no_grad():
            assert_close(net(obs)[row], model.eval()(x)[0][0])


@pytest.mark.parametrize("name", [*BATCHED, *DRAWING, *LOOPED])
def test_it_is_native_resumes_exactly_and_learns_the_same_bits_in_any_company(name):
    group = advance(started(name), 9)
    assert is_native(group)
    assert group.agent.nets.batched == (name not in LOOPED)
    assert_close(weights(group), weights(advance(started(name, False), 9)))
    assert torch.equal(weights(advance(started(name, sessions=[1]), 9))[0], weights(group)[1])
    resumed = started(name, saved=copy.deepcopy(group.state_dict()))
    assert torch.equal(weights(advance(resumed, 8)), weights(advance(group, 8)))


@pytest.mark.parametrize("name", ["dropout", "custom gradient"])
def test_twin_critics_draw_from_their_sessions_stream(name):
    group, alone = (advance(started(name, sessions=numbers, algorithm="SAC"), 12) for numbers in ([0, 1], [1]))
    assert is_native(group) and torch.equal(weights(group)[1], weights(alone)[0])


@pytest.mark.parametrize("name", UNCOMPILED)
def test_what_streams_cannot_serve_still_draws_by_session(name):
    before = torch.get_rng_state()
    group, alone = (advance(started(name, False, numbers), 9) for numbers in ([0, 1], [1]))
    assert group.agent.compile_obstacle() and torch.equal(torch.get_rng_state(), before)
    assert_close(weights(group)[1], weights(alone)[0])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("custom gradient", "session, since vmap cannot batch it: In order to use an autograd.Function"),
        ("hard gumbel", "batching rule for aten::scatter_"),
        ("plain tensor", "neither a parameter nor a buffer"),
        ("kept output", "it sets self.last"),
        ("branch", "uncompiled, since it turns a tensor into a Python value"),
        ("poisson", "uncompiled, since it draws with poisson"),
    ],
)
def test_a_module_that_falls_back_names_the_cause(name, cause):
    (note,) = started(name, False).agent.algorithm.actor.stack.fallbacks()
    assert note.startswith("Around runs once for each session") and cause in note


@pytest.mark.slow
def test_the_runs_log_names_each_fallback_once(tmp_path):
    net = {"type": "Around", "modules": ["custom gradient", "sorting"]}
    meta = {"max_session": 2, "compile": True, "log_frequency": 24, "imports": ["module_kit"], "eval": {"episodes": 0}}
    lab.run(raw_spec(hasty("PPO"), STACKED | {"max_frame": 96}, meta, net=net), data_dir=tmp_path)
    log = next(tmp_path.rglob("run.log")).read_text("utf-8")
    assert log.count("autograd.Function") == log.count("no native form for sort") == 1


def test_hashed_numbers_are_even_and_unrelated():
    first, second = torch.ops.lockstep.hashed(Streams([0, 1]).uniform(2), 2**16)
    assert first.min() >= 0 and first.max() < 1
    assert_close(first.histc(8) / 2**16, [1 / 8] * 8, 0.005)
    related = torch.stack([first, second, first.roll(1), first.roll(64)]).corrcoef()
    assert_close(related, torch.eye(4), 0.015)


def test_wide_dropout_keeps_its_rate_and_compiles_to_the_same_masks():
    net = {"type": "TorchArcNet", "arc": [{"LazyLinear": {"out_features": 128}}, {"Dropout": {"p": 0.25}}]}
    group, eager = (advance(started(net, compiled), 9) for compiled in (True, False))
    assert is_native(group)
    assert_close(weights(group), weights(eager))
    dropped, _ = eager.agent.algorithm.actor.stack.layers[1](torch.ones(3, 500, 128), None, None, True)
    assert_close([(dropped == 0).float().mean(), dropped.mean()], [0.25, 1], 0.005)


class Tempered(lab.Head):
    def __init__(self, size):
        super().__init__(size, per_action=True)
        self.heat, self.mix = nn.Parameter(torch.zeros(size)), nn.Linear(size, size)
        self.mix.load_state_dict({"weight": torch.eye(size), "bias": torch.zeros(size)})

    def forward(self, outputs):
        return self.mix(outputs) * self.heat.exp()


@lab.register
class TemperedPPO(lab.PPO):
    def policy_head(self):
        return Tempered(self.actions.size)


def test_a_head_with_parameters_is_native_and_trained():
    options = {"net": {}, "algorithm": "TemperedPPO", "env": "CartPole-v1"}
    group, eager = (advance(started(compiled=compiled, **options), 17) for compiled in (True, False))
    assert is_native(group) and group.agent.nets.batched
    assert group.agent.algorithm.actor.parameter("heads.policy.heat").all()
    assert_close(weights(group), weights(eager))


@pytest.mark.parametrize(
    ("file", "net", "env"),
    [
        ("mlp", {"type": "MLPNet", "layer_norm": True, "batch_renorm": True}, "CartPole-v1"),
        ("conv", {"type": "ConvNet", "fc_hid_layers": [8]}, {"name": "lab.env.catch:Catch", "image_downsize": [8, 8]}),
        ("recurrent", {"type": "RecurrentNet", "rnn_hidden_size": 8}, "CartPole-v1"),
    ],
)
def test_a_shipped_net_copied_into_a_users_file_makes_the_same_programs_and_bits(file, net, env, monkeypatch):
    source = (Path(lab.__file__).parent / "net" / f"{file}.py").read_text("utf-8").replace("@register\n", "")
    monkeypatch.setitem(sys.modules, "my_nets", module := type(sys)("my_nets"))
    exec(source, vars(module))
    lab.register(getattr(module, net["type"]), "Mine")
    shipped, mine = (advance(started(net | {"type": kind}, env=env), 17) for kind in (net["type"], "Mine"))
    assert is_native(mine) and torch.equal(weights(mine), weights(shipped))
    lengths = [[len(one.parts[0].code) for one in programs(group)] for group in (mine, shipped)]
    assert lengths[0] == lengths[1]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_it_plays_and_exports(part, tmp_path):
    net = {"type": "Around", "modules": [*BATCHED, "dropout", "dropping transformer", "normal mean"][part::4]}
    meta = {"max_session": 1, "imports": ["module_kit"], "eval": {"episodes": 0}, "random_baseline": False}
    run = lab.run(raw_spec(hasty("PPO"), STACKED | {"max_frame": 48}, meta, net=net), data_dir=tmp_path)
    assert main([str(run.path), "export"]) == 0
    module, obs = torch.export.load(next(run.path.rglob("*.pt2"))).module(), torch.linspace(-1, 1, 21).view(7, 3)
    assert_close(module(obs, torch.zeros(7, 1 + 3 * (T - 1)))[0], lab.load_policy(run.path).act(obs.numpy()))


@pytest.mark.slow
def test_usual_modules_compile_without_importing_dynamo():
    code = (
        "import sys, test_net_any_module as t\n"
        "for name in ('residual', 'RMSNorm', 'GroupNorm', 'dropping transformer', 'LSTM', 'pooling', 'embedding'):\n"
        "    t.advance(t.started(name), 9)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "kits")]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {folders}\n{code}"], check=True)
