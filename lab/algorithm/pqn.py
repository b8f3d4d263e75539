"""Parallelised Q-network (Gallici et al. 2025)."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from lab.algorithm.base import AlgorithmOptions
from lab.algorithm.dqn import QNetOptions
from lab.algorithm.on_policy import OnPolicy
from lab.algorithm.setup import Setup
from lab.core.options import Fraction, Options, PerRow, PositiveCount
from lab.core.registry import register
from lab.memory.rollout import Rollout
from lab.ops.distributions import epsilon_greedy, pick
from lab.ops.returns import lambda_return
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams


class PQNOptions(AlgorithmOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
    lam: PerRow[Fraction] = 0.65
    """The λ of Q(λ) returns."""
    explore_var_spec: PerRow[Schedule] = Schedule(name="linear_decay", start_val=1.0, end_val=0.05)
    """Epsilon. By default it falls over the first fifth of the run."""
    time_horizon: PositiveCount = 32
    """Steps of each env in a round. By default a round has at least 512 frames."""
    minibatch_size: PositiveCount = 128
    """Transitions in an update."""
    training_epoch: Annotated[PositiveCount, Field(le=10_000)] = 4  # all passes are shuffled at once
    """Passes over each rollout."""

    def frames_for_some_updates(self, envs: int) -> int:
        return 2 * envs * self.time_horizon


@register
class PQN(OnPolicy):
    """Q-learning on fresh rollouts from many envs. Layer norm takes the place of a replay and a target net."""

    Options: ClassVar[type[Options]] = PQNOptions
    NetOptions = QNetOptions
    action_kinds = ("Discrete",)
    memory_kinds = ("rollout",)
    traceable = True
    options: PQNOptions  # type: ignore[assignment]

    def __init__(self, options: PQNOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("q")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        fall = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.05, "end_step": max(1, max_frame // 5)}
        algorithm = {"explore_var_spec": fall, "time_horizon": max(32, 512 // num_envs)}
        net = {"layer_norm": True, "clip_grad_val": 10.0, "optim_spec": {"name": "RAdam", "lr": 1e-3}}
        return super().defaults(num_envs, max_frame) | {"algorithm": algorithm, "net": net}

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return epsilon_greedy(outputs, self.scheduled["explore_var"], random)

    def train(self, rollout: Rollout) -> None:
        steps = (rollout.steps.obs, rollout.steps.action, self.q_target(rollout))
        self.optimize_epochs(self.update, steps, self.options.training_epoch, self.options.minibatch_size)

    def q_target(self, rollout: Rollout) -> Tensor:
        """r + γ (λ R' + (1 - λ) max Q(s', ·)), from the net that collected the rollout."""
        reward, next_value = map(rollout.by_time, (rollout.steps.reward, self.values(rollout.steps.next_obs)))
        return lambda_return(reward, next_value, *rollout.endings, self.options.gamma, self.options.lam).flatten(1)

    def update(self, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        obs, action, target = batch
        q = pick(self.actor(obs), action)
        self.descend(loss := self.q_loss(q, target), self.actor)
        return {"q_loss": loss, "q": q}

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return self.setup.net.loss_spec(q, target)

    def values(self, obs: Tensor) -> Tensor:
        return self.actor(obs).amax(-1)

    @property
    def horizon(self) -> int:
        return self.options.time_horizon

    @property
    def updates_per_frame(self) -> float:
        frames = self.horizon * self.setup.envs
        return self.options.training_epoch * math.ceil(frames / self.options.minibatch_size) / frames
