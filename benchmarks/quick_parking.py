"""Importing this makes highway-env's parking-v0 several times faster, and leaves its numbers as they are.

That env builds six DataFrames at each step, only to read a row from each.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from highway_env.envs.common.observation import KinematicsGoalObservation


def observe(self: Any) -> dict[str, np.ndarray]:
    if not self.observer_vehicle:
        return {key: np.zeros(len(self.features)) for key in ("observation", "achieved_goal", "desired_goal")}
    states = (self.observer_vehicle.to_dict(), self.observer_vehicle.goal.to_dict())
    own, goal = (np.array([state[key] for key in self.features], float) / self.scales for state in states)
    return {"observation": own, "achieved_goal": own.copy(), "desired_goal": goal}


def play() -> list[Any]:
    env, steps = gym.make("parking-v0"), []
    env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (50, 2)):
        observation, *outcome, _ = env.step(action)
        steps.append(({key: values.tolist() for key, values in observation.items()}, outcome))
    return steps


original = play()
KinematicsGoalObservation.observe = observe
assert play() == original, "this highway-env observes something else"
