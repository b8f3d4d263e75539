"""What the learner sees of a reward."""

import numpy as np

from lab.memory.reward_scale import RewardScale
from lab.ops.moments import RunningMoments
from lab.spec.env_options import EnvOptions
from lab.state import Stateful


class RewardShaper(Stateful):
    """Scales, then normalises, then clips."""

    unsaved = ("gamma", "bounds")

    def __init__(self, options: EnvOptions, gamma: float, sessions: int) -> None:
        self.options, self.gamma = options, gamma
        clip = options.clip_reward
        self.bounds = (-clip, clip) if isinstance(clip, float) else clip
        self.moments = RunningMoments(sessions, 1) if options.normalize_reward else None
        self.scale = RewardScale(self.moments, *(self.bounds or (-np.inf, np.inf))) if self.moments else None
        self.discounted = np.zeros((sessions, options.num_envs))

    @property
    def changes_rewards(self) -> bool:
        return bool(self.options.reward_scale is not None or self.moments or self.bounds)

    def __call__(self, reward: np.ndarray, ended: np.ndarray, raw: bool) -> np.ndarray:
        """With `raw`, normalising and the clip after it are left to whoever applies `scale` later."""
        if (factor := self.options.reward_scale) is not None:
            reward = np.sign(reward) if factor == "sign" else reward * factor
        if self.scale:
            discounted = self.discounted * self.gamma + reward
            self.scale.moments.add(discounted[..., None])
            self.discounted = np.where(ended, 0.0, discounted)
            return reward if raw else self.scale(reward)
        return np.minimum(np.maximum(reward, self.bounds[0]), self.bounds[1]) if self.bounds else reward
