"""Models that the real Stable-Baselines3 has saved."""

import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import lab
from lab.cli import main

Box, Discrete = gym.spaces.Box, gym.spaces.Discrete
LOPSIDED = Box(np.array([-1, 10], np.float32), np.array([3, 200], np.float32))


class Any(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def saved(tmp_path, name, env, policy="MlpPolicy", **keys):
    keys |= {"buffer_size": 100} if name in ("DQN", "SAC", "TD3", "DDPG") else {}
    model = getattr(sb3, name)(policy, env, seed=0, device="cpu", **keys)
    with torch.no_grad():
        for values in model.policy.parameters():  # fresh heads are nearly 0, and would hide a fault
            values += 0.1 * torch.randn_like(values)
    model.save(tmp_path / "model")
    return model, tmp_path / "model.zip"


SPACES = {
    "ppo": ("PPO", Box(-2, 2, (3,)), LOPSIDED, {"net_arch": {"pi": [8], "vf": [5, 6]}, "activation_fn": torch.nn.ELU}),
    "far": ("PPO", Box(1e5, 1e5 + 5, (2,), np.float64), Box(-1, 1, (1,)), {"activation_fn": torch.nn.ReLU}),
    "a2c": ("A2C", Discrete(5), gym.spaces.MultiDiscrete([3, 2]), {}),
    "flags": ("PPO", Box(-2, 2, (2, 3)), gym.spaces.MultiBinary(3), {"net_arch": []}),
    "dqn": ("DQN", gym.spaces.Dict(b=Box(-2, 2, (3,)), a=Discrete(3)), Discrete(4), {}),
    "sac": ("SAC", Box(-2, 2, (3,)), LOPSIDED, {"net_arch": [16, 8]}),
    "td3": ("TD3", Box(-2, 2, (3,)), LOPSIDED, {"net_arch": [16]}),
    "ddpg": ("DDPG", Box(-2, 2, (3,)), LOPSIDED, {"net_arch": [16]}),
}


@pytest.mark.parametrize(("name", "observations", "actions", "keys"), SPACES.values(), ids=SPACES)
def test_it_acts_and_values_as_it_does_there(tmp_path, monkeypatch, name, observations, actions, keys):
    kind = "MultiInputPolicy" if isinstance(observations, gym.spaces.Dict) else "MlpPolicy"
    model, file = saved(tmp_path, name, env := Any(observations, actions), kind, policy_kwargs=keys)
    monkeypatch.setattr(pickle, "loads", None)
    policy, space = lab.load_policy(file, env=env), gym.vector.utils.batch_space(observations, 50)
    space.seed(0)
    for given in (batch := space.sample(), observations.sample()):
        (ours, state), (theirs, _) = (one.predict(given, deterministic=True) for one in (policy, model))
        assert (ours.shape, state) == (theirs.shape, None)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        obs = model.policy.obs_to_tensor(batch)[0]
        if name in ("PPO", "A2C"):
            values, spread = model.policy.predict_values(obs), model.policy.get_distribution(obs).distribution
        elif name == "DQN":
            values = model.q_net(obs).amax(1)
        else:
            both = torch.stack(model.critic(obs, model.policy._predict(obs, deterministic=True)))
            values = both.mean(0) if name == "SAC" else both[0]
    np.testing.assert_allclose(policy.value(batch), values.flatten(), rtol=1e-3, atol=1e-4)
    if name == "A2C":
        np.testing.assert_allclose(policy.probabilities(batch), torch.cat([x.probs for x in spread], 1), atol=1e-5)
    if actions == LOPSIDED and name in ("PPO", "SAC"):
        same = np.tile(batch[0], (4000, 1))
        ours, theirs = (one.predict(same)[0] for one in (policy, model))
        np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.1, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_it_plays_exports_and_starts_a_run(tmp_path, capsys, name, env):
    model, file = saved(tmp_path, name, env, policy_kwargs={"net_arch": [16, 8]})
    obs = np.random.default_rng(0).normal(size=(20, *model.observation_space.shape)).astype(np.float32)
    wanted = model.predict(obs, deterministic=True)[0]
    assert main([str(file), "eval", "--episodes", "2", "-s", f"env.name={env}"]) == 0
    assert "over 2 episode(s)" in capsys.readouterr().out
    policy = lab.load_policy(tmp_path / "model", env=env)
    scores = [evaluate_policy(one, make_vec_env(env, 2, 0), 2)[0] for one in (policy, model)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
    exported = torch.export.load(lab.export(policy, format="pt2")).module()
    np.testing.assert_allclose(exported(torch.tensor(obs)), wanted, atol=1e-5)
    spec = {
        "env": {"name": env, "max_frame": 100},
        "meta": {"init_from": file, "max_session": 1, "eval": {"episodes": 1}},
    }
    run = lab.run(spec, data_dir=tmp_path / "data")  # it ends before its first update
    np.testing.assert_allclose(lab.load_policy(run).act(obs), wanted, atol=1e-5)


def test_vecnormalize_is_refused_until_its_statistics_lie_beside(tmp_path):
    envs = VecNormalize(make_vec_env("Pendulum-v1", 1, 0), clip_obs=1.5)
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.save(file := tmp_path / "model.zip")
    with pytest.raises(lab.SpecError, match=r"VecNormalize.*model\.vecnormalize\.npz"):
        lab.load_policy(file, env="Pendulum-v1")
    np.savez(tmp_path / "model.vecnormalize.npz", mean=envs.obs_rms.mean, var=envs.obs_rms.var, clip=envs.clip_obs)
    obs = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    wanted = model.predict(envs.normalize_obs(obs), deterministic=True)[0]
    np.testing.assert_allclose(lab.load_policy(file, env="Pendulum-v1").act(obs), wanted, atol=1e-6)


def test_vecnormalize_of_rewards_alone_needs_no_statistics(tmp_path):
    envs = VecNormalize(make_vec_env("Pendulum-v1", 1, 0), norm_obs=False)
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.save(file := tmp_path / "model.zip")
    np.savez(tmp_path / "model.vecnormalize.npz")
    obs = np.float32([0.6, 0.8, 1])
    np.testing.assert_allclose(
        lab.load_policy(file, env="Pendulum-v1").act(obs), model.predict(obs, deterministic=True)[0], atol=1e-6
    )


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1"), ("TD3", "Pendulum-v1")])
def test_an_off_policy_model_that_has_trained_loads(tmp_path, name, env):
    model = getattr(sb3, name)(
        "MlpPolicy", env, buffer_size=100, learning_starts=20, batch_size=8, seed=0, device="cpu"
    ).learn(24)
    model.save(file := tmp_path / "rl_model_24_steps.zip")
    obs = np.random.default_rng(0).normal(size=(20, *model.observation_space.shape)).astype(np.float32)
    np.testing.assert_allclose(
        lab.load_policy(file, env=env).act(obs), model.predict(obs, deterministic=True)[0], atol=1e-5
    )
    (tmp_path / "rl_model_vecnormalize_24_steps.pkl").touch()
    with pytest.raises(lab.SpecError, match="VecNormalize"):
        lab.load_policy(file, env=env)


def test_each_model_keeps_the_env_that_it_was_given(tmp_path):
    _, file = saved(tmp_path, "PPO", Any(Box(-2, 2, (3,)), Discrete(2)))
    policies = [lab.load_policy(file, env=Any(Box(-high, high, (3,)), Discrete(2))) for high in (1, 5)]
    assert [policy.make_env().observation_space.high[0] for policy in policies] == [1, 5]


class Odd(torch.nn.Tanh):
    pass


@pytest.mark.parametrize(
    ("keys", "env", "message"),
    [
        ({"use_sde": True}, "Pendulum-v1", "use_sde"),
        ({"policy_kwargs": {"activation_fn": Odd}}, "Pendulum-v1", "activation_fn .*Odd"),
        ({}, None, "which env"),
        ({}, "MountainCarContinuous-v0", "reads 3 numbers"),
        ({}, Any(Box(-8, 8, (3,)), Box(-1, 1, (1,))), "low bound"),
        ({}, Any(Box(-8, 8, (3,)), Discrete(1)), "do not fit"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, keys, env, message):
    with pytest.raises(lab.SpecError, match=f"model.zip: .*{message}"):
        lab.load_policy(saved(tmp_path, "PPO", "Pendulum-v1", **keys)[1], env=env)


def test_other_files(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "model.zip", "w") as archive, archive.open("policy.pth", "w") as weights:
        torch.save({"x": Odd()}, weights)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("data", "{}")
    with pytest.raises(lab.SpecError, match="more than weights"):
        lab.load_policy(file, env="CartPole-v1")
    (zoo := tmp_path / "ppo.yml").write_text("CartPole-v1:\n  n_timesteps: !!float 1e5\nAcrobot-v1:\n  n_envs: 2\n")
    with pytest.raises(lab.SpecError, match=r"RL Zoo.*docs/sb3\.md"):
        lab.load_spec(zoo)


def test_a_model_is_played_by_the_name_that_it_was_saved_under(tmp_path):
    saved(tmp_path, "PPO", "CartPole-v1")
    assert len(lab.evaluate(tmp_path / "model", 1, overrides={"env.name": "CartPole-v1"})) == 1
