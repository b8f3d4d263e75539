"""The GPU path, on a pretend GPU that has real values and keeps CUDA's rules."""

import copy
import gc
import json
import os
import sys
import time

import numpy as np
import pretend_gpu
import pytest
import torch
from pretend_gpu import with_pretend_gpu
from speed_kit import make_group, parameters, run_steps

import lab
from lab.agent import Agent
from lab.compile.cuda_graph import CudaGraph
from lab.core.state import capture, restore
from lab.spec.resolve import resolve
from lab.store.checkpoints import moved_to
from lab.store.trial_record import is_settled
from lab.train.checks import spaces_of
from lab.train.footprint import measure
from lab.train.group import SessionGroup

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
        programs = getattr(arguments[0].setup.updater.compiler, "programs", ())
        known, before, result = len(programs), card.waits, method(*arguments)
        if len(programs) == known:  # a new program is held against an eager call, once
            waits.append(card.waits - before)
        return result

    for name in ("optimize", "optimize_each"):
        method = getattr(lab.Algorithm, name)
        monkeypatch.setattr(lab.Algorithm, name, lambda *arguments, method=method: counting_waits(method, *arguments))
    for compiled in (False, True):
        group = trained(case, device=card.device, compiled=compiled)
        assert group.agent.algorithm.opt_steps.min() >= 2
        assert all(net.stack.params.device == card.device for net in group.agent.nets.built)
        assert (set(waits), card.replays > 0, group.agent.updater.uncompiled) == ({0}, compiled, [])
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
    return json.loads((run.path / "t0/trial.json").read_text("utf-8"))["device"], weights


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)


@pytest.mark.parametrize(("case", "compile"), [("ppo", True), ("pixels", False)])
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


class Hungry(lab.PPO):
    """From `after` frames on, an update takes `megabytes` more for each session than it was measured to."""

    class Options(lab.PPO.Options):
        after: int = 0
        megabytes: int = 4

    def train(self, rollout):
        if self.frame > self.options.after and self.setup.device.type != "cpu":
            torch.empty(self.setup.sessions, self.options.megabytes * 10**6 // 4, device=self.setup.device)
        super().train(rollout)


def hungry_spec(**keys):
    lab.register(Hungry)
    spec = spec_of("ppo", 32, max_session=3, checkpoint_frequency=12, log_frequency=8, compile=False)
    spec["agent"]["algorithm"] |= {"name": "Hungry", **keys}
    return spec


@pytest.mark.parametrize("after", [0, 16])
@with_pretend_gpu
def test_after_running_out_of_memory_fewer_sessions_share_the_gpu_and_learn_the_same(after, tmp_path, no_report):
    roomy = lab.run(hungry_spec(after=after), data_dir=tmp_path)
    pretend_gpu.card.room = 6e6
    tight = lab.run(hungry_spec(after=after), data_dir=tmp_path)
    groups = [json.loads((run.path / "t0/trial.json").read_text("utf-8"))["groups"] for run in (roomy, tight)]
    assert groups == [[[0, 1, 2]], [[0], [1], [2]]]
    assert (tight.path / "run.log").read_text("utf-8").count("goes on from frame 12") == (4 if after else 0)
    torch.testing.assert_close(outcome(tight, 3)[1], outcome(roomy, 3)[1], atol=1e-5, rtol=0)
    columns = ["session", "frame", "opt_step", "episodes"]
    assert tight.train[columns].equals(roomy.train[columns])


@with_pretend_gpu
def test_a_run_that_the_gpu_fails_keeps_its_checkpoints_and_resumes(tmp_path, monkeypatch, no_report):
    def fault(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    spec = hungry_spec(after=16)
    spec["meta"]["max_session"], pretend_gpu.card.room = 1, 2e6
    path = (run := lab.run(spec, data_dir=tmp_path)).path
    assert "out of memory" in run.errors[0]["message"] and "Free the GPU and resume" in run.errors[0]["message"]
    pretend_gpu.card.room = 6e6
    with monkeypatch.context() as patch:
        patch.setattr(pretend_gpu, "adopted", fault)
        assert "illegal memory access" in lab.resume(path).errors[0]["message"]
    assert not is_settled(json.loads((path / "t0/trial.json").read_text("utf-8")))  # so a search would keep them too
    assert [file.name for file in (path / "t0/checkpoint").iterdir()] == ["g0-000000000000012.pt"]
    assert outcome(lab.resume(path), 1)[0] == "cuda"


@with_pretend_gpu
def test_the_planned_memory_is_what_training_takes():
    agent = {"algorithm": PPO | {"time_horizon": 256, "minibatch_size": 2048}, "net": {"hid_layers": [64]}}
    group = make_group(agent, CARTPOLE | {"num_envs": 8}, device=pretend_gpu.card.device)
    planned = 3 * measure(group.spec, group.spaces).on_gpu
    group.start()
    steps = [group.envs.step(np.zeros((3, 8), np.int64))] * 256
    with torch.no_grad():
        list(map(group.agent.observe, steps))
    assert group.agent.algorithm.opt_steps.tolist() == [1] * 3
    assert 1 < planned / pretend_gpu.card.peak < 1.4


@with_pretend_gpu
def test_a_spawned_worker_trains_on_the_gpu(tmp_path, monkeypatch, no_report):
    forked = lab.run(spec_of("ppo", 16, compile=True), data_dir=tmp_path)
    monkeypatch.setenv("PRETEND_GPU_BYTES", "16e9")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr("lab.core.processes.process_context", lambda: torch.multiprocessing.get_context("spawn"))
    assert torch.equal(outcome(lab.run(spec_of("ppo", 16, compile=True), data_dir=tmp_path))[1], outcome(forked)[1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", ["ppo", "pixels", "crossq"])
def test_a_real_gpu_trains_and_resumes(case, compile, tmp_path):
    run = lab.resume(lab.run(spec_of(case, 200, compile=compile), data_dir=tmp_path).path, {"env.max_frame": 300})
    assert (outcome(run)[0], run.train["frame"].max()) == ("cuda", 300)


@pytest.mark.filterwarnings("default:meta.compile")
@with_pretend_gpu
def test_a_scalar_on_the_host_is_not_frozen_into_a_graph():
    @lab.register
    class Scaled(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.scale = torch.ones(())

        def train(self, batch):
            self.scale += 1
            return super().train(batch)

        def q_loss(self, q, target):
            return super().q_loss(q, target) * self.scale

    def run(compiled):
        agent = {"algorithm": {"name": "Scaled", **REPLAY}, "net": {"optim_spec": {"name": "SGD"}}}
        (group := make_group(agent, CARTPOLE, device=pretend_gpu.card.device, compiled=compiled)).start()
        return parameters(run_steps(group, 16)).cpu()

    with pytest.warns(UserWarning, match="Scaled.update cannot be compiled.*reads a tensor on the CPU"):
        torch.testing.assert_close(run(True), run(False), atol=1e-6, rtol=0)


@with_pretend_gpu
def test_with_overlap_the_other_thread_stands_still_during_a_capture(monkeypatch):
    busy, seen, capture_graph = set(), [], CudaGraph.__init__

    def marked(name):
        method = getattr(Agent, name)

        def call(*arguments):
            busy.add(name)
            time.sleep(0.005)
            try:
                return method(*arguments)
            finally:
                busy.remove(name)

        return call

    def capturing(*arguments):
        time.sleep(0.02)
        seen.append(set(busy))
        capture_graph(*arguments)

    for name in ("act", "observe"):
        monkeypatch.setattr(Agent, name, marked(name))
    monkeypatch.setattr(CudaGraph, "__init__", capturing)
    spec = resolve({"agent": {"algorithm": {"name": "SAC", **REPLAY}}, "env": PENDULUM, "meta": {"overlap": True}})
    (group := SessionGroup(spec, spaces_of(spec), [0], device=pretend_gpu.card.device, compiled=True)).start()
    run_steps(group, 12).overlap.finish()
    assert {"act"} in seen and {"observe"} in seen and {"act", "observe"} not in seen
