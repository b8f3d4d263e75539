"""Trains rejax on one workload and notes its progress: `python peer_rejax.py SPEC_JSON FOLDER`.

It runs in an environment of its own (`requirements/rejax.txt`). Where its work differs from the spec:
- It steps gymnax's copy of the env, compiled into the training loop.
- It clips each element of the gradient, not the norm.
- Its DQN updates after every step, so it steps `training_frequency` times as many envs at once.
- Its DQN has a squared loss, its PPO clips the value loss, and truncation counts as termination.

Its own replay samples without replacement, at a cost that grows with the buffer. A plain sampler takes its place here.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import rejax
from rejax.buffers import ReplayBuffer

MARK_SECONDS = 0.15
COUNTERS = {"global_step", "step", "count", "index", "full"}
"""The same for all seeds. If they were batched, `vmap` would run both sides of each branch on them."""


def sample_with_replacement(buffer: ReplayBuffer, count: int, key: jax.Array) -> Any:
    rows = jax.random.randint(key, (count,), 0, buffer.num_entries)
    return jax.tree.map(lambda column: column[rows], buffer.data)


def build(spec: dict[str, Any]) -> Any:
    algorithm, net, env = spec["agent"]["algorithm"], spec["agent"]["net"], spec["env"]
    layers, nets = tuple(net["hid_layers"]), {"activation": net["hid_layers_activation"]}
    settings = {"env": env["name"], "gamma": algorithm["gamma"], "learning_rate": net["optim_spec"]["lr"]}
    settings |= {"agent_kwargs": nets, "max_grad_norm": net.get("clip_grad_val", float("inf"))}
    if algorithm["name"] == "PPO":
        nets["hidden_layer_sizes"] = layers
        steps, epochs = algorithm["time_horizon"], algorithm["training_epoch"]
        settings |= {
            "num_envs": env["num_envs"],
            "num_minibatches": steps * env["num_envs"] // algorithm["minibatch_size"],
        }
        return rejax.PPO.create(num_steps=steps, num_epochs=epochs, gae_lambda=algorithm["lam"], **settings)
    memory = spec["agent"]["memory"]
    settings |= {"buffer_size": memory["max_size"], "batch_size": memory["batch_size"]}
    settings |= {"num_envs": env["num_envs"] * algorithm["training_frequency"]}
    settings |= {"fill_buffer": algorithm["training_start_step"], "num_epochs": algorithm["training_iter"]}
    if algorithm["name"] == "SAC":
        return rejax.SAC.create(hidden_layer_sizes=layers, polyak=1 - net["polyak_coef"], **settings)
    settings |= dict.fromkeys(("eps_start", "eps_end"), algorithm["explore_var_spec"]["start_val"])
    dqn = rejax.DQN.create(ddqn=False, polyak=0.0, target_update_freq=net["update_frequency"], **settings)
    return dqn.replace(agent=dqn.agent.clone(hidden_layer_sizes=layers))  # `create` takes no sizes


def compile_run(algorithm: Any, seeds: int) -> tuple[Any, Any]:
    """The first state, and a function that advances a state in place by some rounds of rejax's own loop."""
    init = jax.jit(algorithm.init_state)
    states = [jax.device_get(init(jax.random.PRNGKey(seed))) for seed in range(seeds)]
    state, iterate = states[0], algorithm.train_iteration
    if seeds > 1:
        axes = jax.tree.map_with_path(lambda path, _: None if str(path[-1])[1:] in COUNTERS else 0, state)
        state = jax.tree.map(lambda *leaves: leaves[0] if leaves[-1] is None else np.stack(leaves[:-1]), *states, axes)
        iterate = jax.vmap(iterate, (axes,), axes)
    advance = jax.jit(
        lambda state, rounds: jax.lax.fori_loop(0, rounds, lambda _, s: iterate(s), state), donate_argnums=0
    )
    return jax.device_put(state), advance.lower(state, 1).compile()


def main() -> None:
    spec, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", str(cache / "rejax"))
    ReplayBuffer.sample = sample_with_replacement
    algorithm, seeds = build(spec), spec["meta"]["max_session"]
    round_frames = algorithm.num_envs * getattr(algorithm, "num_steps", 1)
    left = -(-spec["env"]["max_frame"] // round_frames) if spec["meta"].get("finish") else sys.maxsize
    state, advance = compile_run(algorithm, seeds)
    rounds = getattr(algorithm, "fill_buffer", -1) // round_frames + 2  # up to the first update
    frame, first_frame_at = 0, time.time()
    with (folder / "marks").open("a", buffering=1) as log:
        while rounds := min(rounds, left):
            began = time.process_time()  # which stands still while the process is stopped
            state = jax.block_until_ready(advance(state, rounds))
            frame, left, now = frame + rounds * round_frames, left - rounds, time.time()
            log.write("".join(json.dumps([seed, frame, now, first_frame_at]) + "\n" for seed in range(seeds)))
            fitting = int(rounds * MARK_SECONDS / max(time.process_time() - began, 1e-3))
            rounds = max(1, fitting) if frame > rounds * round_frames else 1  # the first chunk made few updates


if __name__ == "__main__":
    main()
