"""The boundary to a goal env, for hindsight: its own goals beneath any wrappers, and what those do to its rewards."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lab.core.errors import SpecError, describe_with_place
from lab.env import boundary
from lab.env.boundary import EnvFault
from lab.env.generators import GLOBAL_GENERATORS, OwnGlobals
from lab.env.layers import has, parts
from lab.spaces.spaces import Columns, Spaces

KEY = "agent.memory.name: HindsightReplay"
GOALS = ("achieved_goal", "desired_goal")
TRIES = 8
FOLLOW = (
    "Let a wrapper that reshapes rewards define compute_reward too, or use env.reward_scale, env.clip_reward and "
    "env.normalize_reward in its place."
)


class GoalTap:
    """Listens to the steps of the layer that has `compute_reward`. If `reaching`, each seems to reach its goal."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        judges = [part for part in parts(env) if has(part, "compute_reward") and "adapted" not in vars(part)]
        if not judges:
            raise SpecError(f"{KEY} needs the env's compute_reward(achieved_goal, desired_goal, info). Add it.")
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

    read: set[str]

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read |= self.keys() & {key}
        return super().get(key, default)


class _Try(NamedTuple):
    observation: Any
    paid: float
    own: float
    """The reward beneath the wrappers."""
    explained: float


def with_goal_facts(env: gym.Env[Any, Any], spaces: Spaces) -> Spaces:
    """Raises SpecError if a step cannot be given another goal. It changes `env`, which is not to be used again."""
    leaves = {leaf.path: leaf for leaf in spaces.observations.leaves}
    achieved, desired = (leaves.get((key,)) for key in GOALS)
    if not achieved or replace(achieved, path=(GOALS[1],)) != desired or spaces.form in ("team", "turn_based"):
        raise SpecError(
            f"{KEY} needs a goal env of one agent: a Dict observation whose achieved_goal and desired_goal have the "
            "same space. Use Replay."
        )
    tap, info, gains = GoalTap(env), _ReadKeys(), []
    info.read = set()
    if isinstance(tap.judge, gym.vector.VectorEnv):  # its frames have to do
        if spaces.observation_wrappers or achieved.kind != "floats":
            raise SpecError(f"{KEY} needs a vector env's goals as Boxes that no wrapper changes. Use Replay.")
        return spaces
    try:
        for seed in range(TRIES):
            gains += _gain(env, tap, seed)
            info |= tap.info
            for method in filter(None, (tap.compute_reward, tap.terminates)):
                method(tap.goals[0][()], tap.goals[1][()], info)
    except (SpecError, EnvFault):
        raise
    except Exception as error:
        raise SpecError(f"{KEY} could not work out a reward and a termination: {describe_with_place(error)}.") from None
    if not gains:
        raise SpecError(f"{KEY}: compute_reward gives the same whether a goal is reached or not. Read its goals there.")
    if not np.allclose(gains, gains[0], 1e-2) or not gains[0] > 0:
        raise SpecError(f"{KEY}: what the agent is paid does not follow compute_reward in proportion. {FOLLOW}")
    read = {f"info.{key}": np.asarray(info[key]) for key in sorted(info.read)}
    for name in (name for name, values in read.items() if values.dtype.kind not in "biuf"):
        raise SpecError(f"{KEY}: compute_reward reads {name}, which holds no numbers, and so cannot be replayed.")
    spaces = replace(spaces, goal_gain=float(f"{np.median(gains):.6g}"))
    if not (
        read or spaces.observation_wrappers or spaces.adapts or achieved.kind != "floats" or achieved.channels_last
    ):
        return spaces
    columns = [(name, goal.shape, str(goal.dtype)) for name, goal in zip(GOALS, tap.goals, strict=True)]
    columns += [(name, values.shape, "float64") for name, values in read.items()]
    return replace(spaces, goal_columns=(*columns, ("explained", (), "float32"), ("reached", (), "bool")))


def _gain(env: gym.Env[Any, Any], tap: GoalTap, seed: int) -> list[float]:
    """Takes one step as it is, and again as if it had reached its goal. Empty if that is worth nothing."""

    def play(reaching: bool = False, owed: float = 0.0) -> _Try:
        with OwnGlobals(GLOBAL_GENERATORS, seed):
            boundary.reset(env, seed)
            env.action_space.seed(seed)
            tap.reaching, tap.owed = reaching, owed
            observation, paid, *_ = boundary.step(env, env.action_space.sample())
            tap.reaching, tap.owed = False, 0.0
        return _Try(copy.deepcopy(observation), paid, boundary.as_reward(tap.reward), tap.explained())

    plain, again = play(), play()
    if not (worth := tap.explained(reached=True) - again.explained):
        return []
    if plain[2:] != again[2:]:  # it does not repeat from its seed
        return [1.0 if np.isclose(again.paid, again.explained) else np.nan]
    if (reached := play(reaching=True)).own == plain.own:  # its step does not call compute_reward
        if not np.isclose(plain.own, plain.explained, 1e-3, 1e-5):
            raise SpecError(f"{KEY}: the env's rewards differ from its compute_reward. Call that in step.")
        reached = play(reaching=True, owed=worth)
    expected = plain.observation | {GOALS[1]: plain.observation[GOALS[0]]}
    if any(not np.allclose(reached.observation[key], x, 1e-5) for key, x in expected.items() if not _nests(x)):
        raise SpecError(
            f"{KEY}: a wrapper treats the two goals differently, changes over time, or shows the goal elsewhere, so "
            "another goal cannot be put in. Remove it, or use env.normalize_obs in its place."
        )
    return [(reached.paid - plain.paid) / worth if plain.paid == again.paid else np.nan]


def _nests(value: Any) -> bool:
    return isinstance(value, dict | tuple)
