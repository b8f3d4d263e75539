"""Replay of finished episodes with their true returns."""

import numpy as np
import torch

from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.replay import BatchOptions
from lab.memory.ring import Ring, RingMemory
from lab.ops.returns import discounted_sum
from lab.ops.streams import Streams


class ReturnReplay(RingMemory):
    """A sample's `reward` runs to the end of its episode, and `next_obs` is that episode's last observation.

    Steps can be drawn once their episode has ended. A session that has none yet gets samples of weight 0.
    """

    scales_rewards = True
    unsaved = ("gammas",)
    options: BatchOptions

    def __init__(self, options: BatchOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.ring = Ring(-(-options.max_size // setup.envs), setup)
        self.gammas = np.broadcast_to(setup.gamma, (setup.sessions, 1))
        self.ring.add_column("return", np.float32)
        self.ring.add_column("remaining", np.int32)  # steps to the episode's last
        self.finished = np.zeros((setup.sessions, setup.envs), np.int64)  # the steps before this time have returns
        self.extremes = np.zeros((setup.sessions, 2))  # no finished step's reward lies outside these

    def add(self, transition: Transition[np.ndarray]) -> None:
        self._finish(transition.first & (self.finished < self.ring.time))
        self.ring.add(transition)
        self._finish(transition.terminated | transition.truncated)

    def _finish(self, ended: np.ndarray) -> None:
        ring = self.ring
        for session, env in np.argwhere(ended).tolist():
            rows = ring.locate(np.arange(max(self.finished[session, env], ring.oldest), ring.time), env)[session]
            rewards = torch.from_numpy(ring.read("reward", rows))
            decay = torch.full_like(rewards, self.gammas[session, 0])
            ring.columns["return"][rows] = discounted_sum(rewards, decay).numpy()
            ring.columns["remaining"][rows] = np.arange(len(rows))[::-1]
            self.finished[session, env] = ring.time
            seen = np.concatenate([self.extremes[session], rewards.numpy()])
            self.extremes[session] = seen.min(), seen.max()

    def sample(self, random: Streams) -> Sample:
        ring = self.ring
        counts = (self.finished - ring.oldest).clip(0)
        ends = counts.cumsum(1)
        steps = (random.fractions(self.options.batch_size) * ends[:, -1:]).astype(np.int64)
        env = (steps[..., None] >= ends[:, None, :-1]).sum(-1)
        time = ring.oldest + steps - np.take_along_axis(ends - counts, env, 1)
        if self.options.use_cer:
            env[:, -1], time[:, -1] = self.finished.argmax(1), (self.finished.max(1) - 1).clip(ring.oldest)
        rows = ring.locate(time, env)
        remaining = ring.read("remaining", rows)
        last = ring.locate(time + remaining, env)
        discount = (self.gammas ** (remaining + 1) * ~ring.read("terminated", last)).astype(np.float32)
        weight = np.broadcast_to(ends[:, -1:] > 0, rows.shape).astype(np.float32)
        fields = ring.obs(rows), ring.read("action", rows), self._returns(rows, remaining), discount
        return Sample._make((*map(ring.tensor, (*fields, ring.next_obs(last), weight)), ring.noted_at(rows)))

    def _returns(self, rows: np.ndarray, remaining: np.ndarray) -> np.ndarray:
        ring, scale = self.ring, self.setup.reward_scale
        returns = ring.read("return", rows)
        if not scale:
            return returns
        returns = returns / scale.unit
        # A stored sum scales as a whole, unless some of its steps are now clipped.
        for session in np.flatnonzero((scale(self.extremes) != self.extremes / scale.unit).any(1)):
            ahead = np.arange(remaining[session].max() + 1)
            rewards = ring.read("reward", ring.following(rows[session, :, None], ahead))
            rewards = np.clip(rewards / scale.unit[session], scale.low, scale.high) * self.gammas[session] ** ahead
            returns[session] = rewards.sum(1, where=ahead <= remaining[session, :, None])
        return returns.astype(np.float32)
