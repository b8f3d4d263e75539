"""Builds a Stable-Baselines3 or SBX model that does the same work as one of our workloads."""

import importlib
from typing import Any

PACKAGES = {"sb3": "stable_baselines3", "sbx": "sbx"}


def build_peer(peer: str, spec: dict[str, Any], seed: int) -> Any:
    """A model with the workload's env, nets, batch sizes and number of updates."""
    library = importlib.import_module(PACKAGES[peer])
    algorithm, net = spec["agent"]["algorithm"], spec["agent"]["net"]
    settings: dict[str, Any] = {
        "env": _peer_envs(spec["env"], seed),
        "gamma": algorithm["gamma"],
        "learning_rate": net["optim_spec"]["lr"],
        "seed": seed,
        "device": "cpu",
        "policy": "CnnPolicy",
    }
    if net["type"] == "MLPNet":
        settings["policy"] = "MlpPolicy"
        settings["policy_kwargs"] = {
            "net_arch": net["hid_layers"],
            "activation_fn": _activation(peer, net["hid_layers_activation"]),
        }
    elif "MinAtar" in spec["env"]["name"]:
        settings["policy_kwargs"] = {"features_extractor_class": _grid_features(net), "net_arch": []}
    if algorithm["name"] == "PPO":
        return library.PPO(
            gae_lambda=algorithm["lam"],
            n_steps=algorithm["time_horizon"],
            batch_size=algorithm["minibatch_size"],
            n_epochs=algorithm["training_epoch"],
            max_grad_norm=net["clip_grad_val"],
            **settings,
        )
    settings |= {
        "buffer_size": spec["agent"]["memory"]["max_size"],
        "batch_size": spec["agent"]["memory"]["batch_size"],
        "learning_starts": algorithm["training_start_step"],
        "train_freq": algorithm["training_frequency"],
        "gradient_steps": algorithm["training_iter"],
    }
    if algorithm["name"] == "SAC":
        return library.SAC(tau=net["polyak_coef"], **settings)
    epsilon = algorithm["explore_var_spec"]["start_val"]
    if peer == "sb3":  # SBX's DQN has no gradient clipping
        settings["max_grad_norm"] = net["clip_grad_val"]
    return library.DQN(
        target_update_interval=net["update_frequency"],
        exploration_initial_eps=epsilon,
        exploration_final_eps=epsilon,
        **settings,
    )


def _activation(peer: str, name: str) -> Any:
    if peer == "sbx":
        return getattr(importlib.import_module("flax.linen"), name)
    from torch import nn

    return {"tanh": nn.Tanh, "relu": nn.ReLU}[name]


def _grid_features(net: dict[str, Any]) -> type:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    ((channels, kernel, *_),), (width,) = net["conv_hid_layers"], net["fc_hid_layers"]

    class GridFeatures(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, width)
            convolution = nn.Conv2d(space.shape[2], channels, kernel)
            linear = nn.Linear(channels * (space.shape[0] - kernel + 1) ** 2, width)
            self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), linear, nn.ReLU())

        def forward(self, x: Any) -> Any:
            return self.layers(x.permute(0, 3, 1, 2))

    return GridFeatures


def _peer_envs(env: dict[str, Any], seed: int) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if "MinAtar" in env["name"]:
        importlib.import_module("minatar.gym").register_envs()
    if "NoFrameskip" in env["name"]:
        return VecFrameStack(make_atari_env(f"ale_py:{env['name']}", env["num_envs"], seed), 4)
    return make_vec_env(env["name"], env["num_envs"], seed)
