"""The boundary to a goal env, for hindsight: its own goals beneath any wrappers, and what those do to its rewards."""

import copy
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from lab.core.errors import SpecError, describe_with_place
from lab.env import boundary
from lab.env.boundary import EnvFault
from lab.env.generators import GLOBAL_GENERATORS, OwnGlobals
from lab.env.layers import has, parts
from lab.memory.hindsight import NO_GOAL_ENV
from lab.spaces.observations import GOALS
from lab.spaces.spaces import Columns, Spaces

_KEY = "agent.memory.name: HindsightReplay"
_TRIES = 8
_FOLLOW = (
    "Let a wrapper that reshapes rewards define compute_reward too, or use env.reward_scale, env.clip_reward and "
    "env.normalize_reward in its place."
)


class GoalTap:
    """Listens to the steps of the layer that has `compute_reward`. If `reaching`, each seems to reach its goal."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        judges = [part for part in parts(env) if has(part, "compute_reward") and "adapted" not in vars(part)]
        if not judges:
            raise SpecError(f"{_KEY} needs the env's compute_reward(achieved_goal, desired_goal, info). Add it.")
        self.judge, self.reaching, self.owed = judges[0], False, 0.0
        self.terminates = getattr(self.judge, "compute_terminated", None)
        self._step, self._reward = self.judge.step, self.judge.compute_reward
        self.judge.step, self.judge.compute_reward = self.step, self.compute_reward

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return self._reward(achieved, achieved if self.reaching else desired, info)

    def step(self, action: Any) -> Any:
        observation, self.reward, terminated, truncated, info = self._step(action)
        self.goals, self.info = [np.array(observation[key]) for key in GOALS], dict(info)
        if self.reaching:
            observation = {**observation, GOALS[1]: copy.deepcopy(observation[GOALS[0]])}
            info = info | dict.fromkeys(info.keys() & {"is_success"}, True)
        return observation, self.reward + self.owed if self.owed else self.reward, terminated, truncated, info

    def explained(self, reached: bool = False) -> float:
        return boundary.as_reward(self._reward(self.goals[0][()], self.goals[not reached][()], self.info))

    def write(self, columns: Columns, index: int) -> None:
        """Of the last step, as this very env judges it, at its own stage of a curriculum."""
        with boundary.calling("judging the goal", "step"):
            reached = self.terminates and self.terminates(*(goal[()] for goal in self.goals), self.info)
            values = dict(zip(GOALS, self.goals, strict=True)) | {"explained": self.explained(), "reached": reached}
            for name, column in columns.items():
                column[index] = values[name] if name in values else self.info[name.removeprefix("info.")]


class _ReadKeys(dict[str, Any]):
    """An `info` that notes which of its keys are read."""

    def __init__(self) -> None:
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read |= self.keys() & {key}
        return super().get(key, default)


def with_goal_facts(env: gym.Env[Any, Any], spaces: Spaces) -> Spaces:
    """Raises SpecError if a step cannot be given another goal. It changes `env`, which is not to be used again."""
    leaves = {leaf.path: leaf for leaf in spaces.observations.leaves}
    achieved, desired = (leaves.get((key,)) for key in GOALS)
    if not achieved or replace(achieved, path=(GOALS[1],)) != desired or spaces.form in ("team", "turn_based"):
        raise SpecError(NO_GOAL_ENV)
    tap, info, gains = GoalTap(env), _ReadKeys(), []
    frames_suffice = achieved.kind == "floats" and not spaces.observation_wrappers
    if isinstance(tap.judge, gym.vector.VectorEnv):  # its frames have to do
        if not frames_suffice:
            raise SpecError(f"{_KEY} needs a vector env's goals as Boxes that no wrapper changes. Use Replay.")
        return spaces
    try:
        for seed in range(_TRIES):
            gains += _gain(env, tap, seed)
            info |= tap.info
            for method in filter(None, (tap.compute_reward, tap.terminates)):
                method(tap.goals[0][()], tap.goals[1][()], info)
    except (SpecError, EnvFault):
        raise
    except Exception as error:
        raise SpecError(
            f"{_KEY} could not work out a reward and a termination: {describe_with_place(error)}."
        ) from None
    if not gains:
        raise SpecError(
            f"{_KEY}: compute_reward gives the same whether a goal is reached or not. Read its goals there."
        )
    if not np.allclose(gains, gains[0], 1e-2) or not gains[0] > 0:
        raise SpecError(f"{_KEY}: what the agent is paid does not follow compute_reward in proportion. {_FOLLOW}")
    read = {f"info.{key}": np.asarray(info[key]) for key in sorted(info.read)}
    for name in (name for name, values in read.items() if values.dtype.kind not in "biuf"):
        raise SpecError(f"{_KEY}: compute_reward reads {name}, which holds no numbers, and so cannot be replayed.")
    spaces = replace(spaces, goal_gain=float(f"{np.median(gains):.6g}"))
    if frames_suffice and not (read or spaces.adapts or achieved.channels_last):
        return spaces
    columns = [(name, goal.shape, str(goal.dtype)) for name, goal in zip(GOALS, tap.goals, strict=True)]
    columns += [(name, values.shape, "float64") for name, values in read.items()]
    return replace(spaces, goal_columns=(*columns, ("explained", (), "float32"), ("reached", (), "bool")))


def _gain(env: gym.Env[Any, Any], tap: GoalTap, seed: int) -> list[float]:
    """Takes one step as it is, and again as if it had reached its goal. Empty if that is worth nothing."""

    def play(reaching: bool = False, owed: float = 0.0) -> tuple[Any, float, float, float]:
        """The observation, what the agent is paid, the reward beneath the wrappers, and `compute_reward`."""
        with OwnGlobals(GLOBAL_GENERATORS, seed):
            boundary.reset(env, seed)
            env.action_space.seed(seed)
            tap.reaching, tap.owed = reaching, owed
            observation, paid, *_ = boundary.step(env, env.action_space.sample())
            tap.reaching, tap.owed = False, 0.0
        return copy.deepcopy(observation), paid, boundary.as_reward(tap.reward), tap.explained()

    (seen, paid, *beneath), (_, paid_again, own, explained) = play(), play()
    if not (worth := tap.explained(reached=True) - explained):
        return []
    if beneath != [own, explained]:  # it does not repeat from its seed
        return [1.0 if np.isclose(paid_again, explained) else np.nan]
    seen_at_goal, paid_at_goal, own_at_goal, _ = play(reaching=True)
    if own_at_goal == own:  # its step does not call compute_reward
        if not np.isclose(own, explained, 1e-3, 1e-5):
            raise SpecError(f"{_KEY}: the env's rewards differ from its compute_reward. Call that in step.")
        seen_at_goal, paid_at_goal, *_ = play(reaching=True, owed=worth)
    expected = {key: x for key, x in (seen | {GOALS[1]: seen[GOALS[0]]}).items() if not isinstance(x, dict | tuple)}
    if not all(np.allclose(seen_at_goal[key], x, 1e-5) for key, x in expected.items()):
        raise SpecError(
            f"{_KEY}: a wrapper treats the two goals differently, changes over time, or shows the goal elsewhere, so "
            "another goal cannot be put in. Remove it, or use env.normalize_obs in its place."
        )
    return [(paid_at_goal - paid) / worth if paid == paid_again else np.nan]
