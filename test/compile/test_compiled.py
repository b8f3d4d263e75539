import copy

import pytest
import torch
from speed_kit import make_group, parameters, run_steps

import lab
from lab.compile.machine_code import cache_folder
from lab.spec.resolve import resolve
from lab.train.checks import check

pytestmark = pytest.mark.slow

SMALL = {"hid_layers": [16], "lr_scheduler_spec": {"name": "LinearToZero"}, "clip_grad_val": 1.0}
FALL = {"start_val": 0.3, "end_val": 0.1}
CASES = {
    "PPO": (
        {
            "algorithm": {
                "name": "PPO",
                "time_horizon": 16,
                "minibatch_size": 16,
                "training_epoch": 2,
                "clip_eps_spec": FALL,
            },
            "net": SMALL,
        },
        {"name": "CartPole-v1", "num_envs": 2, "max_frame": 200, "normalize_obs": True},
    ),
    "SAC": (
        {
            "algorithm": {"name": "SAC", "training_start_step": 60, "training_iter": 1},
            "memory": {"name": "PrioritizedReplay", "batch_size": 20},
            "net": SMALL,
        },
        {"name": "Pendulum-v1", "num_envs": 2, "max_frame": 200},
    ),
}


def started(case, compiled, saved=None):
    group = make_group(*CASES[case], compiled=compiled)
    group.start(saved)
    return group


@pytest.fixture(scope="module")
def case():
    """Machine code takes a minute to build, so the other algorithms are checked as traced graphs."""
    return "SAC"


@pytest.fixture(scope="module")
def unbroken(case):
    """A compiled group after 64 steps, and its state after 40."""
    group = run_steps(started(case, compiled=True), 40)
    halfway = copy.deepcopy(group.state_dict())
    return run_steps(group, 24), halfway


@pytest.mark.filterwarnings("error:meta.compile")
def test_compiled_training_matches_eager(case, unbroken):
    eager = started(case, compiled=False)
    before = parameters(eager)
    run_steps(eager, 64)
    assert (parameters(eager) - before).abs().max() > 1e-3
    torch.testing.assert_close(parameters(unbroken[0]), parameters(eager), atol=2e-5, rtol=0)
    assert len(unbroken[0].agent.algorithm.compiler.programs) == 2
    for ours, theirs in zip(
        unbroken[0].agent.algorithm.report([0, 2]), eager.agent.algorithm.report([0, 2]), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_a_compiled_run_resumes_exactly_from_cached_programs(case, unbroken):
    cached = {path: path.stat().st_mtime_ns for path in cache_folder().glob("*.pt2")}
    resumed = run_steps(started(case, compiled=True, saved=unbroken[1]), 24)
    assert torch.equal(parameters(resumed), parameters(unbroken[0]))
    assert cached
    assert {path: path.stat().st_mtime_ns for path in cache_folder().glob("*.pt2")} == cached


@pytest.mark.filterwarnings("error:meta.compile")
def test_other_values_need_no_new_program(case, unbroken):
    cached, (agent, env) = set(cache_folder().glob("*.pt2")), copy.deepcopy(CASES[case])
    agent["algorithm"] |= {"gamma": 0.5, "log_alpha_max": -0.001}
    agent["net"] |= {"clip_grad_val": 0.01, "optim_spec": {"name": "Adam", "betas": [0.5, 0.9], "eps": 1e-3}}
    groups = [make_group(agent, env, compiled=compiled) for compiled in (True, False)]
    for group in groups:
        group.start()
    torch.testing.assert_close(*(parameters(run_steps(group, 40)) for group in groups), atol=2e-5, rtol=0)
    assert set(cache_folder().glob("*.pt2")) == cached


def test_a_diverged_session_leaves_the_others_alone_when_compiled(case, unbroken):
    group = started(case, compiled=True, saved=unbroken[1])
    for net in group.agent.nets.built:
        net.stack.params.view(3, -1)[1] = torch.nan
    assert torch.equal(parameters(run_steps(group, 24))[[0, 2]], parameters(unbroken[0])[[0, 2]])


def test_a_compiled_trial_stops_and_resumes_exactly_through_its_workers(unbroken, case, tmp_path):
    agent, env = CASES[case]
    spec = {"agent": agent, "env": env, "meta": {"compile": True, "max_session": 3, "eval": {"episodes": 0}}}
    whole = lab.run(spec, data_dir=tmp_path)
    broken = lab.resume(lab.run(spec, data_dir=tmp_path, callback=lambda report: report.frame < 100).path)
    assert '"compiled": true' in (whole.path / "t0" / "trial.json").read_text()
    assert broken.train.drop(columns="wall_t").equals(whole.train.drop(columns="wall_t"))


def plan_of(frames, compile="auto", **agent):
    raw = {"agent": {"algorithm": "DQN", **agent}, "env": {"name": "CartPole-v1", "max_frame": frames}}
    return check(resolve(raw | {"meta": {"compile": compile}}))[1]


def test_auto_compiles_only_a_run_long_enough_to_repay_it():
    assert [plan_of(frames).compiled for frames in (10_000, 1_000_000)] == [False, True]
    assert plan_of(10_000, compile=True).compiled
    assert not plan_of(1_000_000, compile=False).compiled


def test_auto_leaves_a_wide_net_to_onednn(monkeypatch):
    monkeypatch.setattr("lab.net.dense._HAS_ONEDNN", True)
    assert not plan_of(1_000_000, net={"hid_layers": [256, 256], "gpu": False}).compiled


def test_without_a_compiler_it_says_so_and_runs_eagerly(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(lab.SpecWarning, match=r"no C\+\+ compiler, so this runs eagerly"):
        assert not plan_of(1_000_000).compiled


def test_a_net_that_cannot_be_compiled_says_why():
    net = {"type": "TorchArcNet", "arc": [{"LazyLinear": {"out_features": 8}}, "Dropout"]}
    with pytest.warns(lab.SpecWarning, match="runs once for each session"):
        assert not plan_of(1000, compile=True, net=net).compiled


def test_a_failed_compilation_costs_a_warning_and_changes_no_result(monkeypatch):
    def broken(*_):
        raise RuntimeError("the linker is missing")

    monkeypatch.setattr("lab.compile.machine_code.machine_code", broken)
    with pytest.warns(UserWarning, match="runs eagerly.*the linker is missing"):
        fallen_back = run_steps(started("PPO", compiled=True), 32)
    assert fallen_back.agent.algorithm.compiler.failure == "compiling failed with RuntimeError: the linker is missing"
    assert torch.equal(parameters(fallen_back), parameters(run_steps(started("PPO", compiled=False), 32)))


@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize("damage", ["truncated", "a changed byte"])
def test_a_damaged_program_is_built_again(case, unbroken, damage, monkeypatch, tmp_path):
    sound, rebuilt = {path.name: path.read_bytes() for path in cache_folder().glob("*.pt2")}, []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_folder().mkdir()
    for name, data in sound.items():
        half = len(data) // 2
        rest = b"" if damage == "truncated" else bytes([data[half] ^ 1]) + data[half + 1 :]
        (cache_folder() / name).write_bytes(data[:half] + rest)

    def compile_again(graph, inputs, package):
        rebuilt.append(package.write_bytes(sound[package.name]))

    monkeypatch.setattr("lab.compile.machine_code._compile", compile_again)
    resumed = run_steps(started(case, compiled=True, saved=unbroken[1]), 24)
    assert (len(rebuilt), resumed.agent.algorithm.compiler.failure) == (2, None)
    assert torch.equal(parameters(resumed), parameters(unbroken[0]))
