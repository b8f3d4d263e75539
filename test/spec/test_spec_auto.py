"""What Auto chooses, and from what."""

import json

import gymnasium as gym
import numpy as np
import pydash
import pytest
from group_kit import sampler
from gymnasium.spaces import Box, Dict, Discrete

import lab
from lab.cli import main
from lab.spec.load import spec_from_dict
from lab.spec.resolve import resolve
from lab.spec.search_space import parse_search, with_usual_search
from lab.spec.study import study_cells

ALGORITHM, MEMORY, NET = "agent.algorithm.name", "agent.memory.name", "agent.net.type"
CARTPOLE = {"name": "CartPole-v1"}
TANK = """
import gymnasium as gym, numpy as np

class Tank(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9e4, (1,)), gym.spaces.Box(0, 5e3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.litres = 0, self.np_random.uniform(4e4, 5e4)
        return np.float32([self.litres]), {}

    def step(self, action):
        self.hour += 1
        cost = abs(action[0] - (5e4 - self.litres) / 2) / 1e6
        self.litres = self.np_random.uniform(4e4, 5e4)
        return np.float32([self.litres]), -cost, False, self.hour == 24, {}
"""


def chosen(env, **agent):
    return resolve({"env": env} | ({"agent": agent} if agent else {}))


@pytest.mark.parametrize(
    ("env", "expected", "reason"),
    [
        (CARTPOLE, {ALGORITHM: "Stride", "agent.algorithm.gamma": 0.994}, "cut after 500 steps"),
        (CARTPOLE | {"max_t": 30}, {"agent.algorithm.gamma": 0.95}, "cut after 30 steps"),
        ({"name": "known_envs:Counter", "kwargs": {"length": 300}}, {"agent.algorithm.gamma": 0.99}, "after 300"),
        (CARTPOLE | {"max_frame": 1e7}, {ALGORITHM: "PPO"}, "10,000,000 frames"),
        (CARTPOLE | {"num_envs": 512}, {ALGORITHM: "PPO"}, "512 env"),
        (CARTPOLE | {"max_frame": 3e6}, {"agent.algorithm.training_frequency": 3}, "One update for 3 frames"),
        (sampler(actions=Box(-np.inf, np.inf, (1,))), {ALGORITHM: "PPO"}, "no bounds"),
        (sampler(actions=Box(-1, 1, (6,))), {"agent.memory.n_step": 1}, "6 numbers"),
        (sampler(actions=Dict(n=Discrete(2), x=Box(0, 1, (1,)))), {ALGORITHM: "Stride"}, "Stride"),
        (sampler(Discrete(9)), {"agent.memory.n_step": 1}, "can be counted"),
        (sampler(Dict(eye=Box(0, 255, (84, 84, 3), np.uint8), x=Discrete(2))), {NET: "ConvNet"}, "an image"),
        (sampler(Box(0, 255, (84, 84, 3), np.uint8)), {"agent.memory.max_size": 50_724}, "1 GB"),
        ({"name": "goal_envs:BitFlip"}, {MEMORY: "HindsightReplay"}, "goal env"),
        ({"name": "goal_envs:BitFlip", "max_frame": 1e7}, {ALGORITHM: "Stride"}, "goal env"),
        ({"name": "goal_envs:BitFlip", "frame_skip": 2}, {MEMORY: "Replay"}, "No hindsight"),
    ],
)
def test_it_chooses_by_the_spaces_the_time_limit_and_the_budget_and_says_why(env, expected, reason):
    spec = chosen(env)
    filled = spec.adjusted({"env.kwargs": {}}).to_dict()  # spaces are not JSON
    assert {path: pydash.get(filled, path) for path in expected} == expected
    assert reason in spec.explanation


def test_the_name_of_the_env_makes_no_difference(monkeypatch):
    renamed = gym.envs.registration.EnvSpec("Other-v7", "gymnasium.envs.classic_control:CartPoleEnv", 500, False, 500)
    monkeypatch.setitem(gym.registry, renamed.id, renamed)
    assert chosen({"name": renamed.id}).to_dict()["agent"] == chosen(CARTPOLE, algorithm="Auto").to_dict()["agent"]


def test_a_written_key_wins_and_changes_nothing_else():
    written = {"algorithm": {"gamma": 0.5}, "memory": {"n_step": 7}, "net": {"hid_layers": [5]}}
    expected = pydash.merge(chosen(CARTPOLE).to_dict(), {"agent": written})
    expected["agent"]["net"]["hid_layers"] = [5]
    assert chosen(CARTPOLE, **written).to_dict() == expected
    assert chosen(CARTPOLE | {"max_frame": 1e7}, memory={"batch_size": 8}).algorithm.name == "Stride"


def test_the_saved_spec_holds_every_choice():
    saved = chosen({"name": "lab.env.catch:Catch"}).to_dict()
    again = spec_from_dict(json.loads(json.dumps(saved)))
    assert again.to_dict() == saved and not again.choices and saved["agent"]["algorithm"]["name"] == "Stride"


def test_a_study_chooses_for_each_env():
    study = {"variants": {"Auto": {}, "DQN": {"agent.algorithm": "DQN"}}, "envs": ["CartPole-v1", "MountainCar-v0"]}
    cells = [cell.spec for cell in study_cells(spec_from_dict({"env": {"max_frame": 1000}, "study": study}))]
    found = sorted((spec.algorithm.name, spec.algorithm.options.gamma) for spec in cells)
    assert found == [("DQN", 0.99), ("DQN", 0.99), ("Stride", 0.985), ("Stride", 0.994)]


@pytest.mark.parametrize("algorithm", ["Auto", "PPO", "A2C", "DQN", "Rainbow", "PQN", "SAC", "TD3", "TQC", "CrossQ"])
def test_a_search_without_a_block_tunes_a_few_keys_that_have_an_effect(algorithm, recwarn):
    env = {"name": "Pendulum-v1"} if algorithm in ("SAC", "TD3", "TQC", "CrossQ") else CARTPOLE
    space = parse_search(with_usual_search(chosen(env, algorithm=algorithm)))
    paths = {one.path for one in space.dimensions}
    assert paths > {"agent.net.optim_spec.lr", "agent.algorithm.gamma"} and len(paths) <= 4
    assert space.trials == 12 and all("multi-threaded" in str(one.message) for one in recwarn)


def test_such_a_search_leaves_written_keys_alone():
    raw = {"agent": {"algorithm": {"gamma": 0.9}}, "env": CARTPOLE, "meta": {"max_trial": 5}}
    space = parse_search(with_usual_search(spec_from_dict(raw)))
    assert space.trials == 5 and "agent.algorithm.gamma" not in {one.path for one in space.dimensions}


@pytest.mark.slow
def test_an_env_in_a_file_trains_with_no_spec_and_learns_in_its_own_units(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tank.py").write_text(TANK)
    assert main(["tank.py:Tank", "train", "-s", "env.max_frame=3000", "-s", "meta.max_session=2"]) == 0
    out, err = capsys.readouterr()
    assert "Auto chose:\n- Stride" in err and "cut after 24 steps" in err
    (tmp_path / "tank.py").unlink()
    policy = lab.load_policy(out.splitlines()[-1])
    np.testing.assert_allclose([policy.act([litres])[0] for litres in (4.2e4, 4.8e4)], [4000, 1000], atol=400)
    assert main(["tank.py:Tank", "train"]) == 2 and "tank.py" in capsys.readouterr().err


@pytest.mark.slow
def test_an_env_is_searched_with_no_spec(tmp_path, shared_ray):
    small = {"env.max_frame": 600, "meta.max_trial": 2, "meta.max_session": 1, "meta.search_retrain": 0}
    run = lab.run(lab.load_spec("CartPole-v1", overrides=small), "search", tmp_path)
    specs = [json.loads((run.path / f"t{trial}/spec.json").read_text("utf-8"))["agent"] for trial in range(2)]
    assert {spec["algorithm"]["name"] for spec in specs} == {"Stride"}
    assert len({spec["net"]["optim_spec"]["lr"] for spec in specs}) == 2


@pytest.mark.slow
def test_it_learns_a_goal_env_by_hindsight(tmp_path):
    env, meta = (
        {"name": "goal_envs:BitFlip", "kwargs": {"bits": 9}, "max_frame": 4000, "max_t": 12},
        {"max_session": 2, "eval": {"final_episodes": 50}},
    )
    scores = lab.run({"env": env, "meta": meta}, "train", tmp_path).eval.groupby("session").last()
    assert (scores["info.is_success"] > 0.8).all()


def test_demonstrations_call_for_a_replay(tmp_path):
    steps = {"observations": np.zeros((9, 4)), "actions": np.zeros(9, int), "rewards": np.ones(9)}
    np.savez(tmp_path / "demos.npz", **steps, terminations=np.ones(9, bool))
    spec = chosen(CARTPOLE | {"max_frame": 1e7}, demos=str(tmp_path / "demos.npz"))
    assert spec.algorithm.name == "Stride" and "agent.demos" in spec.explanation
