"""An env for a critic that sees more than the actor (Pinto et al. 2018). With these two keys, no setting is needed."""

import gymnasium as gym
import numpy as np

import lab


@lab.register
class Crosswind(gym.Env):
    """Keep a boat in its lane for 32 steps. The actor has a noisy fix on the boat, and the critic knows the weather.

    A headwind costs more than steering can win, so a critic that cannot see it takes bad weather for bad steering.
    """

    observation_space = gym.spaces.Dict(
        policy=gym.spaces.Box(-np.inf, np.inf, (1,)), critic=gym.spaces.Box(-np.inf, np.inf, (4,))
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.offset, self.crosswind, self.headwind = self.np_random.uniform(-1, 1, 3)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.offset += 0.2 * action[0] + 0.05 * self.crosswind
        self.steps += 1
        reward = -abs(self.offset) - 5 * self.headwind
        return self.observe(), reward, self.steps == 32, False, {"off_course": abs(self.offset)}

    def observe(self) -> dict[str, np.ndarray]:
        return {
            "policy": np.float32([self.offset + self.np_random.normal(0, 0.1)]),
            "critic": np.float32([self.offset, self.crosswind, self.headwind, self.steps / 32]),
        }
