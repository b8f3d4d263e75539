"""Experience replay."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from lab.compile.disguise import resident, to_host
from lab.compile.tape import drawn, repeatable
from lab.core.errors import SpecError
from lab.core.options import Count, Options, PositiveCount, count_up_to
from lab.core.registry import register
from lab.memory.base import MemorySetup, Sample
from lab.memory.ring import Ring, RingMemory
from lab.ops.streams import Streams

_MOST_DRAWS = 1000
"""How often a batch draws again for steps that their agent was away for."""


class BatchOptions(Options):
    batch_size: Annotated[int, *count_up_to(2**20)] = 64
    """Transitions in a replayed batch."""
    max_size: PositiveCount = 100_000
    """Transitions kept for a session, over all its envs."""
    use_cer: bool = False
    """Combined replay (Zhang and Sutton 2017): each batch ends with the newest transition of each env."""


class ReplayOptions(BatchOptions):
    n_step: Annotated[int, *count_up_to(1000)] = 1
    """Rewards summed before bootstrapping. A sum stops at the end of an episode, and at the newest step."""
    burn_in: Annotated[Count, Field(le=1024)] = 8
    """For a net that carries state: the steps that each sample's sequence begins with, which only warm that up."""
    bptt_steps: Annotated[int, *count_up_to(1024)] = 8
    """The steps that follow those, up to the sample's own, which gradients flow back through."""


@register
class Replay(RingMemory):
    """A ring buffer, sampled uniformly with replacement."""

    Options: ClassVar[type[Options]] = ReplayOptions
    scales_rewards = skips_absent = True
    options: ReplayOptions

    def __init__(self, options: ReplayOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        if options.max_size < setup.envs:
            raise SpecError(f"agent.memory.max_size: should be at least env.num_envs ({setup.envs}).")
        self.length = options.burn_in + options.bptt_steps if setup.recurrent else 0
        self.read_from(Ring(options.max_size // setup.envs, setup, self.length))

    def read_from(self, ring: Ring) -> None:
        source = self.setup.reward_scale and self.setup.reward_scale.source
        self.ring, self.chooser = ring, ring.function(self._choose, subject=self)
        self.reader = ring.function(self._read, source, self.setup.prices, subject=self)

    @property
    def replayed_steps(self) -> tuple[int, int] | None:  # type: ignore[override]
        return (self.options.burn_in, self.options.bptt_steps) if self.length else None

    @repeatable
    def sample(self, random: Streams) -> Sample:
        return self.read(self.draw(random))

    @repeatable
    def draw(self, random: Streams) -> np.ndarray:
        (steps,) = self.chooser(drawn(random.fractions(self.options.batch_size), random, "fraction"))
        return self.without_absent(steps, random)

    def _choose(self, fractions: np.ndarray) -> tuple[np.ndarray]:
        time, envs = self.ring.cursor[0], self.setup.envs
        held = np.minimum(time, self.ring.capacity)
        return (self.with_newest((fractions * (held * envs)).astype(np.int64) + (time - held) * envs, time),)

    @repeatable
    def without_absent(self, steps: np.ndarray, random: Streams) -> np.ndarray:
        """Draws again in place of each step that its agent was away for."""
        ring, envs = self.ring, self.setup.envs
        for _ in range(_MOST_DRAWS if self.setup.spaces.has_absences else 0):
            if not (absent := to_host(ring.read("absent", ring.rows_of(steps)))).any():
                break
            for row in np.flatnonzero(absent.any(1)):
                count = absent[row].sum()
                steps[row, absent[row]] = random.generators[row].integers(ring.oldest * envs, ring.time * envs, count)
        return steps

    def with_newest(self, steps: np.ndarray, time: int) -> np.ndarray:
        """Applies `use_cer`."""
        if self.options.use_cer:
            count, end = min(self.setup.envs, max(1, steps.shape[1] // 2)), time * self.setup.envs
            steps[:, -count:] = end - 1 - (np.arange(count) + time * count) % self.setup.envs
        return steps

    @repeatable
    def read(self, steps: np.ndarray) -> Sample:
        return self.as_sample(self.reader(steps))

    @repeatable
    def as_sample(self, arrays: Sequence[np.ndarray]) -> Sample:
        """From what `assemble` gives."""
        tensors = list(map(self.ring.tensor, arrays))
        return Sample._make((*tensors[:5], None, dict(zip(self.ring.noted, tensors[5:], strict=True))))

    def outcome(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's reward, and whether it terminated."""
        return self.ring.scaled_rewards(rows), self.ring.read("terminated", rows)

    def scaled(self, rewards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """What the learner sees of the env's own `rewards`, which are those of the steps at `rows`."""
        rewards, scale = self.ring.charged(self.setup.shape_reward(rewards), rows), self.setup.reward_scale
        return (scale(rewards) if scale else rewards).astype(np.float32)

    def _read(self, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.assemble(steps, self.outcome)

    def assemble(self, steps: np.ndarray, outcome: Callable[[np.ndarray], Any]) -> tuple[np.ndarray, ...]:
        """The fields of a sample, and then its columns."""
        ring, gamma, envs = self.ring, np.asarray(self.setup.gamma, np.float32), self.setup.envs
        time, env = (steps // envs, steps % envs) if envs > 1 else (steps, 0)
        rows = last = ring.locate(time, env)
        (reward, over), discount = outcome(rows), gamma
        for ahead in range(1, self.options.n_step):
            now = resident(ring.cursor)[0]
            going = ~(over | ring.read("terminated", last) | ring.read("truncated", last)) & (time + ahead < now)
            more, over = outcome(last := np.where(going, ring.following(last), last))
            reward += np.where(going, discount * more, 0)
            discount = np.where(going, discount * gamma, discount)
        discount = np.where(over, 0, discount)
        obs = ring.sequence(rows, self.length, next_obs=False) if self.length else ring.obs(rows)
        next_obs = ring.sequence(last, self.length, next_obs=True) if self.length else ring.next_obs(last)
        return (
            obs,
            ring.read("action", rows),
            reward,
            discount,
            next_obs,
            *(ring.read(name, rows) for name in ring.noted),
        )
