"""Trains our algorithms and sb3-contrib's with the same hyperparameters, env and frames, and tabulates both scores."""

import argparse
import json
import tempfile
from typing import Any, NamedTuple

import numpy as np

import lab
from benchmarks.pages import RESULTS, fill_section, markdown_table

SEEDS, EVALUATIONS, EPISODES = 5, 5, 20
STORE = RESULTS / "contrib.json"
BITS = {"name": "stable_baselines3.common.envs:BitFlippingEnv", "kwargs": {"n_bits": 10, "max_steps": 10}}


class Case(NamedTuple):
    algorithm: str
    env: dict[str, Any]
    frames: int
    settings: dict[str, Any]
    """As SB3 names them."""
    hindsight: bool = False


Q_SETTINGS = {
    "train_freq": 4,
    "target_update_interval": 200,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.05,
}
CASES = {
    "QRDQN on CartPole": Case("QRDQN", {"name": "CartPole-v1"}, 25_000, Q_SETTINGS | {"gamma": 0.99}),
    "TQC on Pendulum": Case("TQC", {"name": "Pendulum-v1"}, 8000, {"train_freq": 2, "gamma": 0.98, "tau": 0.02}),
    "QRDQN with hindsight on 10 bits": Case("QRDQN", BITS, 15_000, Q_SETTINGS | {"gamma": 0.9}, hindsight=True),
}
RATE, BATCH, WIDTHS, QUANTILES, START = 2e-3, 64, [64, 64], 10, 500


def ours(case: Case) -> list[list[float]]:
    given = case.settings
    algorithm = {"name": case.algorithm, "gamma": given["gamma"], "quantiles": QUANTILES}
    algorithm |= {"training_start_step": START, "training_frequency": given["train_freq"]}
    net: dict[str, Any] = {"hid_layers": WIDTHS, "optim_spec": {"name": "Adam", "lr": RATE}}
    memory: dict[str, Any] = {"name": "Replay", "batch_size": BATCH}
    if case.algorithm == "TQC":
        algorithm["log_alpha_min"], net["polyak_coef"] = -20, given["tau"]
    else:
        end = {"end_val": given["exploration_final_eps"], "end_step": given["exploration_fraction"] * case.frames}
        algorithm["explore_var_spec"], net["optim_spec"]["eps"] = end, 0.01 / BATCH
        net |= {"update_type": "replace", "update_frequency": given["target_update_interval"]}
    if case.hindsight:
        memory |= {"name": "HindsightReplay", "success_reward": -0.5}
    evaluation = {"frequency": case.frames // EVALUATIONS, "episodes": EPISODES}
    spec = {
        "agent": {"algorithm": algorithm, "memory": memory, "net": net},
        "env": case.env | {"max_frame": case.frames, "normalize_obs": False, "normalize_reward": False},
        "meta": {"max_session": SEEDS, "seed": 1000, "cores": 1, "eval": evaluation, "random_baseline": False},
    }
    with tempfile.TemporaryDirectory() as scratch:
        return lab.run(spec, "train", scratch).eval.pivot(index="session", columns="frame")["return"].values.tolist()


def theirs(case: Case, seed: int) -> list[float]:
    import gymnasium as gym
    import sb3_contrib
    import torch
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.envs import BitFlippingEnv
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)

    def make() -> Any:
        return BitFlippingEnv(**BITS["kwargs"]) if case.hindsight else gym.make(case.env["name"])

    model = getattr(sb3_contrib, case.algorithm)(
        "MultiInputPolicy" if case.hindsight else "MlpPolicy",
        make(),
        learning_rate=RATE,
        batch_size=BATCH,
        learning_starts=START,
        policy_kwargs={"net_arch": WIDTHS, "n_quantiles": QUANTILES},
        replay_buffer_class=HerReplayBuffer if case.hindsight else None,
        buffer_size=case.frames,
        seed=seed,
        device="cpu",
        **case.settings,
    )
    scores, judged = [], make_vec_env(make, 10, seed=10_000 + 10 * seed)

    def evaluate(*_: Any) -> bool:
        if model.num_timesteps % (case.frames // EVALUATIONS) == 0:
            scores.append(float(evaluate_policy(model, judged, EPISODES)[0]))
        return True

    model.learn(case.frames, evaluate)
    return scores


def write_table(results: dict[str, Any]) -> None:
    from lab.results.statistics import mean_interval

    def cell(scores: np.ndarray) -> str:
        mean, low, high = mean_interval(scores.tolist())
        digits = 1 if abs(mean) < 20 else 0
        return f"{mean:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"

    rows = [
        [name, f"{CASES[name].frames // 1000}k"]
        + [cell(np.array(result[side])[:, part].mean(1)) for part in (slice(-1, None), slice(None)) for side in result]
        for name, result in results.items()
    ]
    header = ["Case", "Frames", "Final: ours", "sb3-contrib", "Mean of the curve: ours", "sb3-contrib"]
    fill_section("contrib", markdown_table(header, rows))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = {}
    for name, case in CASES.items():
        results[name] = {"ours": ours(case), "theirs": [theirs(case, seed) for seed in range(SEEDS)]}
        results[name] = {side: np.round(scores, 2).tolist() for side, scores in results[name].items()}
        print(name, results[name], flush=True)
    STORE.write_text(json.dumps(results) + "\n")
    write_table(results)


if __name__ == "__main__":
    main()
