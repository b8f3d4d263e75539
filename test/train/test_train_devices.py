"""torch's meta device stands in for a GPU: it shows any tensor left on the host, and every wait for a result."""

import pytest
import torch
from speed_kit import make_group, run_steps
from torch.utils._python_dispatch import TorchDispatchMode

import lab

aten = torch.ops.aten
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


class Accelerator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.updating, self.waits_in_updates, self.uploads = False, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in torch.utils._pytree.tree_leaves(args) if isinstance(value, torch.Tensor)]
        to_host = func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
        if (to_host or func is aten._local_scalar_dense.default) and args[0].is_meta:
            self.waits_in_updates += self.updating
            return torch.zeros(args[0].shape, dtype=args[0].dtype) if to_host else 2
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
            self.uploads.append(args[0])
        elif func not in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default):
            assert len({value.device for value in tensors if value.dim()}) <= 1, f"{func} mixes devices"
        return func(*args, **kwargs)


def watch(case):
    group, accelerator = make_group(*CASES[case], device=torch.device("meta")), Accelerator()
    algorithm, optimize = group.agent.algorithm, group.agent.algorithm.optimize

    def watched(*arguments):
        accelerator.updating = True
        metrics = optimize(*arguments)
        accelerator.updating = False
        return metrics

    algorithm.optimize = watched
    group.start()
    with accelerator:
        run_steps(group, 9)
    return group, accelerator


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_updates_stay_on_the_device_and_never_wait_for_it(case):
    group, accelerator = watch(case)
    assert group.agent.algorithm.opt_steps.min() >= 2
    assert accelerator.waits_in_updates == 0
    assert all(net.stack.params.is_meta for net in group.agent.nets.built)


def test_pixels_reach_the_device_as_bytes():
    assert {values.dtype for values in watch("pixels")[1].uploads if values.numel() > 1000} == {torch.uint8}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", ["ppo", "pixels", "crossq"])
def test_a_gpu_run_trains_and_resumes(case, compile, tmp_path):
    agent, env = CASES[case]
    spec = {"agent": agent, "env": env | {"max_frame": 200}, "meta": {"compile": compile, "max_session": 2}}
    run = lab.resume(lab.run(spec, data_dir=tmp_path).path, {"env.max_frame": 300})
    assert '"device": "cuda"' in (run.path / "t0" / "trial.json").read_text()
    assert (run.status, run.train["frame"].max()) == ("done", 300)
