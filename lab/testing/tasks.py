"""Tasks of a few states, whose right values and actions are known."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

_SIGHTS = 3
BOX_ACTIONS = (-0.5, 0.5)
"""The continuous forms of the discrete actions 0 and 1."""


class State(NamedTuple):
    sight: int
    """The observation, which is one-hot."""
    reward: float = 0.0
    best: int | None = None
    """If set, only this action earns the whole reward."""
    then: int | None = None
    """The state that follows. With none, the episode terminates."""
    truncated: bool = False


class Task(NamedTuple):
    states: tuple[State, ...]
    starts: tuple[int, ...] = (0,)
    """Episodes start from these in turn."""

    @property
    def has_choices(self) -> bool:
        return any(state.best is not None for state in self.states)

    def value(self, state: State, gamma: float) -> float:
        return state.reward + (0.0 if state.then is None else gamma * self.value(self.states[state.then], gamma))

    def episode(self, start: int) -> Iterator[State]:
        yield (state := self.states[start])
        if state.then is not None and not state.truncated:
            yield from self.episode(state.then)


TASKS = {
    "constant_value": Task((State(0, 1),)),
    "value_by_observation": Task((State(0, -1), State(1, 1)), starts=(0, 1)),
    "discounting": Task((State(0, then=1), State(1, then=2), State(2, 1))),
    # The choice comes second, so the first state's value shows whether it is backed up from the best action.
    "best_action": Task((State(0, then=1), State(1, 1, best=1))),
    "action_by_observation": Task((State(0, 1, best=0), State(1, 1, best=1)), starts=(0, 1)),
    # The cut episode is worth γ. Taken as terminal it would be worth 0, and bootstrapped from the reset, -γ.
    "time_limit": Task((State(0, then=1, truncated=True), State(1, 1), State(2, -1)), starts=(0, 2, 1)),
    # A paying episode follows both a truncated and a terminated one that pay nothing.
    "no_leak_across_reset": Task((State(0, then=2, truncated=True), State(1, 1), State(2)), starts=(0, 1, 2, 1)),
    # The last two states look alike, and only the first sight tells them apart.
    "memory": Task(
        (State(0, then=2), State(1, then=3), State(2, then=4), State(2, then=5), State(2, 1, 0), State(2, 1, 1)),
        starts=(0, 1),
    ),
}


def observation(state: State) -> np.ndarray:
    return (np.arange(_SIGHTS) == state.sight).astype(np.float32)


def action_space(kind: str) -> gym.Space[Any]:
    return gym.spaces.Box(-1, 1, (1,)) if kind == "Box" else gym.spaces.Discrete(2)


def miss(action: Any, best: int, kind: str) -> float:
    """How far an action is from the best: 1 for the other of the two choices."""
    return abs(float(action[0]) - BOX_ACTIONS[best]) if kind == "Box" else float(action != best)


class TaskEnv(gym.Env[np.ndarray, Any]):
    """Plays the task that `by_seed` gives for its seed, so that one group of sessions can learn all tasks at once."""

    def __init__(self, kind: str, by_seed: Mapping[str, str]) -> None:
        self.kind, self.by_seed = kind, by_seed
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (_SIGHTS,)), action_space(kind)

    @property
    def best(self) -> int | None:
        return self.state.best

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.task, self.episodes = TASKS[self.by_seed.get(str(seed), "constant_value")], seed
        self.episodes += 1
        self.state = self.task.states[self.task.starts[self.episodes % len(self.task.starts)]]
        return observation(self.state), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        state = self.state
        reward = state.reward - (0.0 if state.best is None else miss(action, state.best, self.kind) ** 2)
        if state.then is not None:
            self.state = self.task.states[state.then]
        return observation(self.state), reward, state.then is None, state.truncated, {}


class WanderEnv(gym.Env[np.ndarray, Any]):
    """Random observations, and episodes of random length that end in both ways. Actions change only the reward."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.observation_space, self.action_space = gym.spaces.Box(-np.inf, np.inf, (_SIGHTS,)), action_space(kind)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._look(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, luck = 1 - miss(action, int(self.seen[0] > 1), self.kind), self.np_random.random()
        return self._look(), reward, luck < 0.15, luck > 0.9, {}

    def _look(self) -> np.ndarray:
        self.seen = self.np_random.normal(1, 2, _SIGHTS).astype(np.float32)
        return self.seen


class UnitsEnv(gym.Env[np.ndarray, Any]):
    """The sign of the first feature says which action pays. Its arguments change only the units, or add nuisances."""

    def __init__(
        self,
        kind: str,
        shift: Any = 0,
        scale: Any = 1,
        reward: float = 1,
        bounds: Sequence[float] = (-1, 1),
        awkward: bool = False,
        unpaid_steps: int = 0,
    ) -> None:
        self.kind, self.shift, self.scale, self.reward, self.bounds = kind, shift, scale, reward, bounds
        self.awkward, self.unpaid_steps = awkward, unpaid_steps
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (_SIGHTS + 8 * awkward,))
        self.action_space = gym.spaces.Box(bounds[0], bounds[1], (1,)) if kind == "Box" else action_space(kind)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._look(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.interp(action, self.bounds, (-1, 1)) if self.kind == "Box" else action
        self.unpaid_steps -= 1
        reward = self.reward * (1 - miss(action, self.best, self.kind) ** 2) * (self.unpaid_steps < 0)
        return self._look(), reward, self.np_random.random() < 0.3, False, {}

    def _look(self) -> np.ndarray:
        random = self.np_random
        seen = random.normal(size=_SIGHTS)
        self.best = int(seen[0] > 0)
        if self.awkward:
            seen[0] *= 1e6 if random.random() < 0.002 else 1  # a sensor's glitch
            nuisances = [0, 1e6, 1e3 * (random.random() < 0.003), random.standard_cauchy() ** 2]
            seen = np.concatenate([seen, nuisances, np.arange(4) == random.integers(4)])
        return ((seen + self.shift) * self.scale).astype(np.float32)
