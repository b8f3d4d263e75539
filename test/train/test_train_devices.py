"""The GPU path, on a pretend GPU that has real values and keeps CUDA's rules."""

import copy
import gc
import json

import pretend_gpu
import pytest
import torch
from pretend_gpu import with_pretend_gpu
from speed_kit import make_group, parameters, run_steps

import lab
from lab.compile.cuda_graph import CudaGraph
from lab.state import capture, restore
from lab.store.checkpoints import moved_to

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:meta.compile")]
CARTPOLE, PENDULUM = {"name": "CartPole-v1", "num_envs": 2}, {"name": "Pendulum-v1", "num_envs": 2}
PIXELS = {"name": "lab.env.catch:Catch", "num_envs": 2, "frame_op": "concat"}
CONV = {"type": "ConvNet", "conv_hid_layers": [[4, 4, 2], [4, 3, 2]], "fc_hid_layers": [8], "batch_norm": True}
ROLLOUT, REPLAY = {"training_frequency": 4}, {"training_start_step": 8, "training_iter": 1}
PPO = {"name": "PPO", "time_horizon": 4, "minibatch_size": 4, "training_epoch": 1}
CASES = {
    "ppo": ({"algorithm": PPO | {"normalize_v_targets": True}}, PENDULUM | {"normalize_obs": True}),
    "recurrent": ({"algorithm": PPO, "net": {"type": "RecurrentNet", "cell_type": "LSTM"}}, CARTPOLE),
    "pixels": ({"algorithm": {"name": "DDQN", **REPLAY}, "net": CONV}, PIXELS),
    "masks": ({"algorithm": {"name": "SAC", **REPLAY}}, {"name": "Taxi-v4", "num_envs": 2}),
    "reinforce": ({"algorithm": {"name": "Reinforce"}}, CARTPOLE | {"max_t": 4}),
    "sarsa": ({"algorithm": {"name": "SARSA", **ROLLOUT}}, CARTPOLE),
    "sil": ({"algorithm": {"name": "SIL", **ROLLOUT}}, CARTPOLE),
    "acer": ({"algorithm": {"name": "ACER", "training_start_step": 8, "replay_ratio": 1, **ROLLOUT}}, CARTPOLE),
    "crossq": ({"algorithm": {"name": "CrossQ", **REPLAY}}, PENDULUM),
    "td3": ({"algorithm": {"name": "TD3", "action_noise": "ornstein_uhlenbeck", **REPLAY}}, PENDULUM),
}


def trained(case, **settings):
    group = make_group(*copy.deepcopy(CASES[case]), **settings)
    group.start()
    return run_steps(group, 9)


@pytest.mark.parametrize("case", CASES)
@with_pretend_gpu
def test_updates_stay_on_the_device_never_wait_for_it_and_match_the_cpu_eagerly_and_as_graphs(case, monkeypatch):
    card, on_cpu, waits = pretend_gpu.card, trained(case), []

    def counting_waits(method, *arguments):
        before, result = card.waits, method(*arguments)
        waits.append(card.waits - before)
        return result

    for name in ("optimize", "optimize_each"):
        method = getattr(lab.Algorithm, name)
        monkeypatch.setattr(lab.Algorithm, name, lambda *arguments, method=method: counting_waits(method, *arguments))
    for compiled in (False, True):
        group = trained(case, device=card.device, compiled=compiled)
        assert group.agent.algorithm.opt_steps.min() >= 2
        assert all(net.stack.params.device == card.device for net in group.agent.nets.built)
        assert (set(waits), card.replays > 0, group.agent.algorithm.uncompiled) == ({0}, compiled, [])
        torch.testing.assert_close(parameters(group).cpu(), parameters(on_cpu), atol=2e-5, rtol=0)


@with_pretend_gpu
def test_pixels_reach_the_device_as_bytes():
    group = make_group(*CASES["pixels"], device=pretend_gpu.card.device)
    group.start()
    pretend_gpu.card.uploads.clear()
    run_steps(group, 9)
    assert {dtype for dtype, size in pretend_gpu.card.uploads if size > 1000} == {torch.uint8}


@with_pretend_gpu
def test_the_pretend_gpu_keeps_cudas_rules():
    values = torch.ones(2, device=pretend_gpu.card.device)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        CudaGraph(lambda given: [given[0] * given[0].sum().item()], [values])


@with_pretend_gpu
def test_an_old_graph_is_never_freed_during_a_capture():
    values, held = torch.ones(2, device=pretend_gpu.card.device), []

    def double(given):
        if pretend_gpu.card.capture:
            held.clear()
            [[] for _ in range(500_000 * gc.isenabled())]  # enough to set off a full collection
            gc.collect(1 + gc.isenabled())
        return [2 * given[0]]

    for keep in (False, True):
        old = CudaGraph(lambda given: list(given), [values])
        old.cycle, held[:] = old, [old] * keep
        del old
        assert CudaGraph(double, [values])([values + 2])[0].tolist() == [6, 6]
        assert gc.isenabled()


@with_pretend_gpu
def test_a_users_tensors_follow_the_run_to_its_device():
    device = pretend_gpu.card.device
    state = moved_to(capture({"made later": [torch.ones(2)], "array": torch.ones(2).numpy()}), device)
    restored = restore({"made later": []}, state)
    assert restored["made later"][0].device == device and restored["made later"][0].tolist() == [1, 1]
    assert restored["array"].tolist() == [1, 1]


def spec_of(case, frames, gpu=True, **meta):
    agent, env = copy.deepcopy(CASES[case])
    meta = {"max_session": 2, "eval": {"episodes": 1}, "random_baseline": False, "cores": 1} | meta
    return {
        "agent": agent | {"net": agent.get("net", {}) | {"gpu": gpu}},
        "env": env | {"max_frame": frames, "max_t": 5},
        "meta": meta,
    }


def outcome(run, sessions=2):
    """The device, and the last weights of all sessions."""
    assert (run.status, run.errors) == ("done", [])
    nets = [net for k in range(sessions) for net in torch.load(run.path / f"t0/s{k}/last.pt")["nets"]]
    weights = torch.cat([values.flatten() for net in nets for state in net for values in state.values()])
    return json.loads((run.path / "t0/trial.json").read_text())["device"], weights


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("lab.analysis.report.write_report", lambda path: None)


@pytest.mark.parametrize(("case", "compile"), [("ppo", True), ("pixels", False), ("td3", True)])
@with_pretend_gpu
def test_a_run_resumes_exactly_on_the_gpu_and_goes_on_between_devices(case, compile, tmp_path, monkeypatch, no_report):
    def run(*stages):
        path = None
        for visible, frames in stages:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
            spec = spec_of(case, frames, compile=compile and visible == "0")
            last = lab.resume(path, {"env.max_frame": frames}) if path else lab.run(spec, data_dir=tmp_path)
            path, (device, weights) = last.path, outcome(last)
            assert device == ("cuda" if visible else "cpu")
        return weights

    unbroken = run(("0", 32))
    assert torch.equal(run(("0", 18), ("0", 32)), unbroken)
    with pytest.warns(lab.SpecWarning, match="so this runs on the CPU"):
        torch.testing.assert_close(run(("0", 12), ("", 22), ("0", 32)), unbroken, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", ["ppo", "pixels", "crossq"])
def test_a_real_gpu_trains_and_resumes(case, compile, tmp_path):
    run = lab.resume(lab.run(spec_of(case, 200, compile=compile), data_dir=tmp_path).path, {"env.max_frame": 300})
    assert (outcome(run)[0], run.train["frame"].max()) == ("cuda", 300)
