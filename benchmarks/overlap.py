"""What meta.overlap gains with one session on two cores, where the env is about as slow as the learner."""

import tempfile
from statistics import median
from typing import Any

import lab

TARGETS = {"PPO": 1.6, "SAC": 1.4}
CASES: dict[str, dict[str, Any]] = {
    "PPO on HalfCheetah, 128 wide": {
        "agent": {
            "algorithm": {"name": "PPO", "time_horizon": 1024, "minibatch_size": 64, "training_epoch": 20},
            "net": {"hid_layers": [128, 128]},
        },
        "env": {"name": "HalfCheetah-v5", "max_frame": 20_480},
    },
    "SAC on HalfCheetah, an update for 4 frames": {
        "agent": {"algorithm": {"name": "SAC", "training_frequency": 64, "training_iter": 16}},
        "env": {"name": "HalfCheetah-v5", "max_frame": 20_480},
    },
}


def frames_per_second(spec: dict[str, Any], overlap: bool) -> float:
    meta = {"max_session": 1, "overlap": overlap, "log_frequency": 4096, "eval": {"episodes": 0}}
    with tempfile.TemporaryDirectory() as folder:
        rows = lab.run(spec | {"meta": meta | {"random_baseline": False}}, data_dir=folder).train
        first, last = rows.iloc[0], rows.iloc[-2]  # whole rounds, each of which both collected and learned
        return float((last.frame - first.frame) / (last.wall_t - first.wall_t))


def main() -> None:
    for name, spec in CASES.items():
        gains = [frames_per_second(spec, True) / frames_per_second(spec, False) for _ in range(3)]
        found = f"{median(gains):.2f} times, from {min(gains):.2f} to {max(gains):.2f}"
        print(f"{name}: {found} (target: {TARGETS[name[:3]]})", flush=True)


if __name__ == "__main__":
    main()
