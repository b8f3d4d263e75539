"""Demonstrations for the checks of an algorithm that learns offline."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

from lab.env.make import make_env
from lab.spaces.actions import Actions
from lab.spaces.masks import mask_flags, mask_in
from lab.spec.spec import Spec
from lab.testing.tasks import BOX_ACTIONS

STEPS, _SKILL = 400, 0.7
_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations", "next_observations")


@contextmanager
def with_demos(spec: Spec, seed: int = 0) -> Iterator[Spec]:
    """If it needs some: random play of the env with this seed, but mostly the best action where a probe has one."""
    if spec.demos or not spec.offline:
        yield spec
        return
    with closing(make_env(spec.env)) as env, tempfile.TemporaryDirectory() as folder:
        steps, random, (obs, info) = [], np.random.default_rng(seed), env.reset(seed=seed)
        env.action_space.seed(seed + 1)
        for _ in range(STEPS):
            action, best = env.action_space.sample(), getattr(env.unwrapped, "best", None)
            if isinstance(env.action_space, Discrete) and (mask := mask_in(info)) is not None:
                action = env.action_space.sample((mask_flags(Actions.of(env.action_space), mask) > 0).astype(np.int8))
            if best is not None and random.random() < _SKILL:
                bounds = getattr(env.unwrapped, "bounds", (-1, 1))
                action = np.full_like(
                    action, np.interp(BOX_ACTIONS[best], (-1, 1), bounds) if np.ndim(action) else best
                )
            after, reward, terminated, truncated, info = env.step(action)
            steps.append((obs, action, reward, terminated, truncated, after))
            obs, info = env.reset() if terminated or truncated else (after, info)
        np.savez(path := Path(folder, "demos.npz"), **dict(zip(_COLUMNS, zip(*steps, strict=True), strict=True)))
        yield replace(spec, demos=str(path))
