"""Writes format_2/ with release 1.1 (commit de43064): python make_format_2.py CHECKOUT_OF_THAT_RELEASE

It holds what format_1/ lacks. As there, run this only to add a folder, and change the code if a test of one fails.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from make_format_1 import DERIVED, PENDULUM, PPO, REPLAY, TWO, small_spec

STORE = Path(__file__).absolute().parent / "format_2"
OWN = {"meta.imports": ["project/format_2_envs.py"]}
RATES = {"agent.net.optim_spec.lr__grid_search": [1e-3, 3e-3, 1e-2]}
PACKED = PPO | TWO | {"search": RATES, "meta.search_pack": 3, "meta.search_retrain": 2}
POPULATION = PACKED | {"meta.search_scheduler": {"name": "pbt", "interval": 80}, "meta.search_retrain": 0}
POPULATION |= {"search": {"agent.net.optim_spec.lr__loguniform": [1e-3, 3e-2]}, "meta.max_trial": 3}
STUDY = PPO | TWO | {"study": {"variants": {"far": {}, "near": {"agent.algorithm.gamma": 0.8}}}}
DEMOS = REPLAY | PENDULUM | {"agent.demos": "demos.npz"}
TEAM = PPO | OWN | TWO | {"env.name": "format_2_envs:Shifts", "env.log_info": {"cost": "sum"}}
GOALS = REPLAY | OWN | TWO | {"env.name": "format_2_envs:Bits", "agent.memory.name": "HindsightReplay"}
ORDERS = PPO | OWN | {"env.name": "format_2_envs:Orders", "env.log_info": {"cost": "sum"}}
RUNS = {
    "packed_search": ("PPO", PACKED),
    "interrupted_packed_search": ("PPO", PACKED | {"meta.search_scheduler": {"grace_period": 64}}),
    "population_search": ("PPO", POPULATION),
    "interrupted_population_search": ("PPO", POPULATION),
    "study": ("PPO", STUDY),
    "interrupted_study": ("PPO", STUDY),
    "interrupted_hindsight": ("DQN", GOALS),
    "demonstrations": ("SAC", DEMOS),
    "interrupted_offline": ("TD3BC", PENDULUM | {"agent.demos": "demos.npz", "agent.memory.batch_size": 8}),
    "interrupted_team": ("PPO", TEAM),
    "turns": ("PPO", PPO | {"env.name": "pettingzoo.classic.tictactoe_v3:env", "env.self_play.copies": 2}),
    "vector": ("DQN", REPLAY | OWN | {"env.name": "format_2_envs:Poles", "env.max_t": None}),
    "interrupted_variant": ("RNDPPO", PPO | TWO | {"meta.imports": ["project/rnd_ppo.py"], "meta.compile": True}),
    "rainbow": ("Rainbow", REPLAY | {"agent.algorithm.atoms": 5}),
    "curriculum": ("PPO", ORDERS | {"env.curriculum": {"level": {"start_val": 0, "end_val": 1, "end_step": 100}}}),
    "wrapped": ("PPO", PPO | {"env.wrappers": ["NormalizeObservation"], "env.frame_skip": 2, "meta.overlap": True}),
}


def first_actions(policy):
    """On the first steps of one episode, each as a flat list."""
    env, actions = policy.make_env(), []
    observation, info = env.reset(seed=0)
    for _ in range(3):
        if isinstance(observation, list):  # a seat for each agent
            action = flat = [policy.act(own) for own in observation]
        else:
            action = policy.act(observation, action_mask=info.get("action_mask"))
            flat = [action[key] for key in sorted(action)] if isinstance(action, dict) else action
        actions.append(np.ravel(flat).tolist())
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            break
    return actions


def mode_of(name):
    return next((mode for mode in ("search", "study") if mode in name), "train")


def store(lab, name, spec):
    """Also notes in expected.json what the release itself made of the folder."""
    sent = []

    def interrupt(report):
        if name.startswith("interrupted") and report.frame >= 120 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))

    try:
        path = lab.run(spec, mode_of(name), callback=interrupt).path
    except lab.Interrupted as interrupted:
        path = interrupted.path
    shutil.copytree(path, STORE / name, ignore=DERIVED)
    run = lab.load_run(path)
    assert not run.errors and (run.status == "interrupted") == name.startswith("interrupted")
    expected = {"status": run.status, "scores": run.summary.score.tolist()}
    expected["actions"] = first_actions(lab.load_policy(path, trial=0))
    longer = {"env.max_frame": 400} if mode_of(name) == "train" and run.status == "done" else {}
    expected |= {"resume": longer, "train": lab.resume(path, longer).train.drop(columns="wall_t").to_csv(index=False)}
    (STORE / f"{name}.expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_demos(path):
    import gymnasium as gym

    env, steps = gym.make("Pendulum-v1", max_episode_steps=20), []
    env.action_space.seed(0)
    for seed in range(3):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            after, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
            steps.append((observation, action, reward, observation := after, terminated, truncated))
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    np.savez_compressed(path, **dict(zip(names, zip(*steps, strict=True), strict=True)))


def main(release):
    sys.path.insert(0, str(release))
    import lab

    assert Path(lab.__file__).is_relative_to(release)
    shutil.copytree(release / "examples", STORE / "examples", ignore=DERIVED, dirs_exist_ok=True)
    if not (STORE / "demos.npz").exists():
        write_demos(STORE / "demos.npz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copytree(release / "examples", "project")
        shutil.copy(STORE.with_name("format_2_envs.py"), "project")
        shutil.copy(STORE / "demos.npz", ".")
        for name, run in RUNS.items():
            if not (STORE / name).exists():
                store(lab, name, small_spec(name, *run))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
