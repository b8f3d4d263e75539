"""Self-play: recent copies of each session's policy, which its envs' other seats are given to."""

from collections.abc import Sequence

import numpy as np

from lab.agent import Agent
from lab.core.errors import SpecError
from lab.core.state import Stateful
from lab.net.network import Network
from lab.ops.streams import Purpose, Streams, derive_seed, to_device


def check_self_play(agent: Agent) -> None:
    if agent.actor.past.shape[-1] or agent.actor.state.shape[-1] or agent.algorithm.episode_state.shape[-1]:
        raise SpecError(
            "agent.net: an opponent in self-play remembers nothing between moves. Remove env.frame_op, recurrence, and "
            "exploration that lasts several steps."
        )


class Opponents(Stateful):
    """Env number e of a session meets its e-th newest copy. They explore as the learner does."""

    stored = "stacks made"

    def __init__(self, agent: Agent, seeds: Sequence[int]) -> None:
        self.agent, self.seeds, actor, options = agent, seeds, agent.algorithm.actor, agent.spec.env.self_play
        self.nets = [Network("opponent", actor.build, actor.reader) for _ in range(options.copies)]
        self.stacks, self.made = [net.stack for net in self.nets], 0
        self.interval = options.interval or max(1, agent.spec.session_frames // 20)

    def keep_up(self, frame: int) -> None:
        """Renews a copy for each interval that has begun. At first, all are the policy as it began."""
        if (due := frame // self.interval + 1) > self.made:
            count = len(self.nets)
            for number in range(self.made, due)[-count:] if self.made else range(count):
                self.nets[number % count].follow(self.agent.algorithm.actor, 1)
            self.made = due

    def __call__(self, frames: np.ndarray, frame: int, turn: int) -> np.ndarray:
        algorithm, count = self.agent.algorithm, len(self.nets)
        obs = to_device(frames.reshape(len(self.seeds), -1, frames.shape[-1]), self.agent.device)
        outputs = self.nets[(self.made - 1) % count](obs)
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        for age in range(1, min(count, obs.shape[1])):
            older = self.nets[(self.made - 1 - age) % count](obs[:, age::count])
            outputs[:, age::count] = older[0] if isinstance(older, tuple) else older
        # Not from a running stream, since how often this is called depends on the other sessions' games.
        seeds = [derive_seed(seed, Purpose.OPPONENT, frame, turn) for seed in self.seeds]
        random = Streams(seeds, self.agent.device, 0)
        return algorithm.actions.to_env(algorithm.act(outputs, random).flatten(0, 1).numpy(force=True))
