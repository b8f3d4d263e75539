"""Writes format_1/ with release 1.0 (commit 0be8a43): python make_format_1.py CHECKOUT_OF_THAT_RELEASE

Users hold folders like these, so if their tests fail, it is the code that must change. Run this only to add a folder:
it leaves the existing ones alone. A later format gets a script and folders of its own.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pydash

STORE = Path(__file__).absolute().parent / "format_1"
DERIVED = shutil.ignore_patterns("graph", "report.html", "run.log", ".lock", "__pycache__")
REPLAY = {"agent.algorithm.training_start_step": 30, "agent.memory": {"batch_size": 8, "max_size": 100}}
PPO = {"agent.algorithm.time_horizon": 16, "agent.algorithm.minibatch_size": 16, "agent.algorithm.training_epoch": 2}
NORMALISED = {"env.normalize_obs": True, "env.normalize_reward": True}
PENDULUM, TWO = {"env.name": "Pendulum-v1"}, {"meta.max_session": 2}
SEARCH = PPO | {"meta.search_retrain": 1, "search": {"agent.algorithm.gamma__grid_search": [0.8, 0.9]}}
RUNS = {
    "finished": ("PPO", PPO | NORMALISED | TWO | {"env.array_env": False}),
    "interrupted": ("SAC", REPLAY | PENDULUM | TWO),
    "search": ("PPO", SEARCH),
    "interrupted_search": ("PPO", SEARCH | {"meta.search_resources": {"cpu": 2}}),
    "recurrent": ("PPO", PPO | {"agent.net": {"type": "RecurrentNet", "fc_hid_layers": [4], "rnn_hidden_size": 4}}),
    "prioritised": ("DoubleDQN", REPLAY | TWO | {"agent.memory.name": "PrioritizedReplay", "agent.memory.n_step": 2}),
    "normalised_rewards": ("SAC", REPLAY | PENDULUM | NORMALISED),
    "discrete_sac": ("SAC", REPLAY),
    "crossq": ("CrossQ", REPLAY | PENDULUM),
    "td3": ("TD3", REPLAY | PENDULUM | {"agent.algorithm.action_noise": "ornstein_uhlenbeck"}),
    "reinforce": ("Reinforce", TWO),
    "sarsa": ("SARSA", {}),
    "a3c": ("A3C", TWO),
    "sil": ("SIL", {"agent.memory": {"batch_size": 8, "max_size": 100}}),
    "acer": ("ACER", {"agent.algorithm.training_start_step": 30, "agent.memory.max_size": 100}),
    "masked": ("PPO", PPO | {"env.name": "Taxi-v4", "agent.algorithm.time_horizon": 4, "agent.net.hid_layers": [2]}),
    "pixels": (
        "PPO",
        PPO
        | {"env.name": "lab.env.catch:Catch", "env.image_downsize": [10, 10], "env.frame_op": "concat"}
        | {"agent.net": {"type": "ConvNet", "conv_hid_layers": [[2, 4, 2]], "fc_hid_layers": [4]}},
    ),
    "odd_spaces": ("PPO", PPO | {"env.name": "odd_spaces:OddSpaces", "meta.imports": ["project/odd_spaces.py"]}),
}


def small_spec(name, algorithm, changes):
    spec = {
        "name": name,
        "agent": {"algorithm": {"name": algorithm}, "net": {"hid_layers": [4]}},
        "env": {"name": "CartPole-v1", "num_envs": 2, "max_frame": 240, "max_t": 25},
        "meta": {"max_session": 1, "log_frequency": 40, "eval": {"frequency": 120, "episodes": 2}},
    }
    for path, value in changes.items():
        pydash.set_(spec, path, pydash.clone_deep(value))
    return spec


def greedy_actions(policy):
    """On the first steps of one episode."""
    env, actions = policy.make_env(), []
    observation, info = env.reset(seed=0)
    policy.reset()
    for _ in range(6):
        actions.append(policy.act(observation, action_mask=info.get("action_mask")))
        observation, _, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            break
    return np.array(actions).tolist()


def store(lab, name, spec):
    """Also notes in expected.json what the release itself made of the folder."""
    sent = []

    def interrupt(report):
        if name.startswith("interrupted") and report.frame >= 120 and report.trial == ("search" in name) and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))

    try:
        path = lab.run(spec, "search" if "search" in name else "train", callback=interrupt).path
    except lab.Interrupted as interrupted:
        path = interrupted.path
    shutil.copytree(path, STORE / name, ignore=DERIVED)
    run = lab.load_run(path)
    expected = {"status": run.status, "scores": run.summary.score.tolist()}
    expected["actions"] = greedy_actions(lab.load_policy(path))
    longer = {} if "search" in name or name == "interrupted" else {"env.max_frame": spec["env"]["max_frame"] + 160}
    expected |= {"resume": longer, "train": lab.resume(path, longer).train.drop(columns="wall_t").to_csv(index=False)}
    (STORE / f"{name}.expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main(release):
    sys.path.insert(0, str(release))
    import lab

    assert Path(lab.__file__).is_relative_to(release)
    shutil.copytree(release / "examples", STORE / "examples", ignore=DERIVED, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copytree(release / "examples", "project")
        shutil.copy(STORE.with_name("odd_spaces.py"), "project")
        specs = {name: small_spec(name, *run) for name, run in RUNS.items()}
        brief = {"env.max_frame": 400, "meta.max_session": 2, "agent.net.width": 4, "agent.memory.max_size": 300}
        specs["own_parts"] = lab.load_spec("project/spec.json", "own_parts", brief | {"meta.log_frequency": 80})
        for name, spec in specs.items():
            if not (STORE / name).exists():
                store(lab, name, spec)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
