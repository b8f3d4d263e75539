"""One env behind the boundary, and what it takes to put it back: how its episode began, and the actions since."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from lab.core.errors import describe_with_place
from lab.core.state import State
from lab.env import boundary
from lab.env.boundary import EnvFault
from lab.env.carried import Carried, OwnGlobals
from lab.env.curriculum import Progress, follows_progress, tell
from lab.env.goals import GoalTap
from lab.env.statistics import Statistics
from lab.env.vector import OneCopy
from lab.env.wrappers import OwnReturn, find_wrapper
from lab.spaces.masks import mask_in
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions, is_atari

MakeEnv = Callable[[], gym.Env[Any, Any]]


class Copy:
    """Each call writes its observation into `frame`, and raises EnvFault if the env does anything wrong."""

    def __init__(self, make: MakeEnv, options: EnvOptions, spaces: Spaces, seed: int, cut_at: int | None) -> None:
        self.options, self.spaces, self.seed, self.cut_at = options, spaces, seed, cut_at or math.inf
        try:
            with OwnGlobals(spaces.global_generators, seed):
                self.env = make()
            self.statistics = Statistics(self.env, options, spaces)
        except (Exception, SystemExit) as error:
            raise EnvFault("reset", f"making the env raised {describe_with_place(error)}", raised=True) from error
        # Seeded anew, since a constructor that seeds them would make every copy the same.
        self.globals = OwnGlobals(spaces.global_generators, seed)
        self.tally = find_wrapper(self.env, OwnReturn)
        self.beginning: State = {}
        self.actions, self.steps, self.score = bytearray(), 0, 0.0
        self.follows_progress = follows_progress(self.env, options)
        self.goals = GoalTap(self.env) if spaces.goal_columns else None
        if isinstance(core := self.env.unwrapped, OneCopy):
            core.lanes.assume(spaces)

    def start(self, frame: np.ndarray, progress: Progress, statistics: State) -> None:
        try:
            self.statistics.load(statistics, frozen=not progress.training)
        except ValueError as error:
            raise EnvFault("reset", str(error)) from None
        self.inherited = statistics
        seed_what_reset_may_not(self.env, self.seed)
        self._reset(self.seed, frame, progress)
        self.carried = Carried(self.env, is_atari(self.options.name))

    def restart(self, frame: np.ndarray, progress: Progress) -> None:
        try:
            self.beginning = self.carried.beginning()
        except Exception as error:
            raise EnvFault("reset", f"saving its state raised {describe_with_place(error)}", raised=True) from error
        if self.spaces.global_generators:
            self.beginning["globals"] = self.globals.state()
        if self.spaces.observation_wrappers:
            self.beginning["statistics"] = self.statistics.state()
        self._reset(None, frame, progress)

    def step(self, action: Any, frame: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """The reward, both flags and the info. The caller adds the action's bytes to `actions`."""
        if self.spaces.global_generators:
            with self.globals:
                observation, reward, terminated, truncated, info = boundary.step(self.env, self.given(action))
        else:
            observation, reward, terminated, truncated, info = boundary.step(self.env, self.given(action))
        self.write(observation, info, frame)
        self.steps += 1
        self.score += reward
        return reward, terminated, truncated or self.steps >= self.cut_at, info

    def given(self, action: Any) -> Any:
        return self.spaces.actions.nested(action)

    def write(self, observation: Any, info: dict[str, Any], frame: np.ndarray) -> None:
        boundary.write(self.spaces, observation, mask_in(info) if info and self.options.action_mask else None, frame)

    def save(self) -> tuple[Any, ...]:
        present = self.carried.present() | {"score": float(self.score)}
        present |= {"progress": tuple(self.progress)} if self.follows_progress else {}
        present |= {"statistics": self.inherited} if self.inherited else {}
        return self.seed, self.beginning, np.frombuffer(bytes(self.actions), np.uint8), present

    def replay(self, beginning: State, record: np.ndarray, present: State, frame: np.ndarray) -> bool:
        """Takes what `save` gave. Says whether the episode got as far as it had, with the same return."""
        progress = Progress(*present["progress"]) if "progress" in present else Progress.final(self.options)
        self.start(frame, progress, {} if beginning else present.get("statistics", {}))
        self.carried.load(present if beginning else {})
        if beginning:
            self.carried.load(beginning)
            self.statistics.load(beginning.get("statistics", {}))
            if "globals" in beginning:
                self.globals.load(beginning["globals"])
            self.restart(frame, progress)
        actions, seats = self.spaces.actions, [self.spaces.agents] * (self.spaces.form == "team")
        dtype = np.int64 if actions.kind == "Discrete" else actions.env_dtype
        self.actions += record.tobytes()
        try:
            replayed = np.frombuffer(record.tobytes(), dtype).reshape(-1, *seats, *actions.env_shape).copy()
            ended = any(any(self.step(action, frame)[1:3]) for action in actions.each(replayed))
        except EnvFault:  # an episode that has gone another way may forbid the action
            ended = True
        self.carried.load(present)
        return not ended and present.get("score", self.score) == self.score

    def _reset(self, seed: int | None, frame: np.ndarray, progress: Progress) -> None:
        self.actions.clear()
        self.steps, self.score, self.progress = 0, 0.0, progress
        with self.globals:
            try:
                if self.follows_progress:
                    tell(self.env, self.options, progress)
            except Exception as error:
                raise EnvFault("reset", f"on_progress raised {describe_with_place(error)}", raised=True) from error
            observation, info = boundary.reset(self.env, seed)
        if self.tally:
            self.tally.total = 0.0
        self.write(observation, info, frame)


def seed_what_reset_may_not(env: gym.Env[Any, Any], seed: int) -> None:
    """An env that samples its spaces, or skips `super().reset(seed=seed)`, would draw from the system's entropy."""
    core = env.unwrapped
    if core._np_random is None:  # reading np_random would make one
        gym.Env.reset(core, seed=seed)
    for offset, name in enumerate(("observation_space", "action_space"), 1):
        if isinstance(space := getattr(core, name, None), gym.Space):
            space.seed(seed + offset * 2**31)
