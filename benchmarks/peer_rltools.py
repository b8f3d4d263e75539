"""Trains RLtools on one workload and notes its progress: `python peer_rltools.py SPEC_JSON FOLDER`.

It runs in an environment of its own (`requirements/rltools.txt`), with one seed, on Gymnasium's env.
It does not clip gradients. Its SAC computes the target anew for each critic, and updates once a step whatever the spec.
"""

import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

MARK_SECONDS = 0.1


def make_env(name: str) -> gym.Env:
    """RLtools insists on actions in [-1, 1]. One product costs it less than `RescaleAction` would."""
    env = gym.make(name)
    scale, unit = env.action_space.high, gym.spaces.Box(-1, 1, env.action_space.shape)
    return env if (scale == 1).all() else gym.wrappers.TransformAction(env, scale.__mul__, unit)


def use_openblas() -> None:
    """RLtools looks only for a system BLAS, so its compiler is pointed at the wheel's, whose names have a prefix."""
    import scipy_openblas32

    lib = scipy_openblas32.get_lib_dir()
    macros = ["RL_TOOLS_BACKEND_ENABLE_OPENBLAS", "RL_TOOLS_DISABLE_UNALIGNED_MEMORY_ALLOCATIONS"]
    flags = [f"-D{macro}" for macro in (*macros, "cblas_sgemm=scipy_cblas_sgemm", "cblas_dgemm=scipy_cblas_dgemm")]
    flags += [f"-Wl,--no-as-needed,-rpath,{lib}", f"{lib}/libscipy_openblas.so"]
    os.environ["RL_TOOLS_COMPILER"] = shlex.join(["g++", *flags])


def build(spec: dict[str, Any]) -> Any:
    mkl = "RL_TOOLS_FORCE_MKL" in os.environ or "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    if not mkl:  # on AMD, OpenBLAS is faster
        use_openblas()
    # RLtools builds under the temporary folder that it finds on import.
    tempfile.tempdir = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve())
    import rltools

    algorithm, net, env = spec["agent"]["algorithm"], spec["agent"]["net"], spec["env"]
    (width,) = set(net["hid_layers"])  # it has one width for all layers
    settings = {"GAMMA": algorithm["gamma"], "OPTIMIZER_ALPHA": net["optim_spec"]["lr"]}
    settings |= {"N_ENVIRONMENTS": env["num_envs"], "STEP_LIMIT": 10**9}
    for role in ("ACTOR", "CRITIC"):
        settings[f"{role}_HIDDEN_DIM"], settings[f"{role}_NUM_LAYERS"] = width, len(net["hid_layers"]) + 1
        settings[f"{role}_ACTIVATION_FUNCTION"] = net["hid_layers_activation"].upper()
    if algorithm["name"] == "PPO":
        settings |= {"LAMBDA": algorithm["lam"], "ON_POLICY_RUNNER_STEPS_PER_ENV": algorithm["time_horizon"]}
        settings |= {"BATCH_SIZE": algorithm["minibatch_size"], "N_EPOCHS": algorithm["training_epoch"]}
    else:
        memory = spec["agent"]["memory"]
        settings |= {"ACTOR_BATCH_SIZE": memory["batch_size"], "CRITIC_BATCH_SIZE": memory["batch_size"]}
        settings |= {"REPLAY_BUFFER_CAP": memory["max_size"], "N_WARMUP_STEPS": algorithm["training_start_step"]}
        settings["CRITIC_POLYAK"] = 1 - net["polyak_coef"]
    name = f"{env['name'].partition('-')[0]}_{width}"  # so that workloads do not evict each other's builds
    train = getattr(rltools, algorithm["name"])
    return train(
        lambda: make_env(env["name"]), enable_evaluation=False, enable_blas=mkl, interface_name=name, **settings
    )


def main() -> None:
    spec, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    algorithm, env = spec["agent"]["algorithm"], spec["env"]
    step_frames = algorithm.get("time_horizon", 1) * env["num_envs"]
    last_frame = env["max_frame"] if spec["meta"].get("finish") else float("inf")
    state, start = build(spec).State(0), algorithm.get("training_start_step", 0)
    frame, marked_at, first_frame_at = 0, 0.0, time.time()
    with (folder / "marks").open("a", buffering=1) as log:
        while frame < last_frame:
            state.step()
            frame, now = frame + step_frames, time.time()
            if frame > start and (now - marked_at >= MARK_SECONDS or frame >= last_frame):
                log.write(json.dumps([0, frame, now, first_frame_at]) + "\n")
                marked_at = now


if __name__ == "__main__":
    main()
