"""Stride: one learner for every kind of action, whose settings do not depend on the env's units.

Its critic learns the return's distribution by cross-entropy (Bellemare et al. 2017), on atoms that always fit, since
rewards are scaled to them. Real-valued parts of an action come from SAC's actor, and are the critic's input. Discrete
parts are the critic's outputs, as in DQN. So it is C51 where all are discrete, and a distributional SAC where none is.
It explores in strides: a draw of noise is held for several steps (Dabney et al. 2021).
"""

import math
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from lab.algorithm.exploration import held_noise
from lab.algorithm.off_policy import DelayedActorOptions, OffPolicyActorCritic
from lab.algorithm.setup import Setup
from lab.algorithm.temperature import SoftNetOptions
from lab.algorithm.updater import Metrics
from lab.compile.tape import repeatable
from lab.core.options import Count, Fraction, Options, PerRow, Positive, PositiveCount, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.heads import Head
from lab.net.options import TargetOptions
from lab.ops.distributions import FORBIDDEN, SquashedNormal, allowed
from lab.ops.returns import project_onto
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams

_HEADROOM = 1.25
"""The atoms reach this far past the largest recent return, so that a better policy than any so far has a value."""
_FOR_REALS = "twin_critics target_std init_alpha alpha_lr"
_FOR_CHOICES = "explore_var_spec.start_val explore_var_spec.end_val temperature"


class StrideOptions(DelayedActorOptions):
    atoms: Annotated[Count, Field(ge=2, le=1024)] = 51
    """They are evenly spaced over ± 1.25 `env.return_size`."""
    longest_stride: PositiveCount = 64
    """A draw of noise is held for n steps or more with probability 1 / n, up to this many."""
    explore_var_spec: PerRow[Schedule] = Schedule(name="linear_decay", start_val=1.0, end_val=0.01)
    """For discrete parts: the chance of starting a stride of one random choice. It falls over a fifth of the run."""
    temperature: Positive = 0.03
    """For discrete parts: between strides, choices are drawn from softmax(Q / this), as that cools."""
    action_gap: PerRow[Fraction] = 0.7
    """Without real parts: a target is lowered by this share of how far its choice is behind the best one."""
    twin_critics: bool = True
    """For real parts: learn two critics, and take targets from the lower."""
    noise_share_spec: PerRow[Schedule] = Schedule(name="linear_decay", start_val=1.0, end_val=0.0)
    """It falls over half of the run, and `temperature` with it. Of n real parts, this over n² is pure noise."""
    target_std: PerRow[Positive] = 0.15
    """For real parts: α keeps the entropy at that of a Gaussian this wide, where actions span ±1."""
    init_alpha: PerRow[Positive] = 0.01
    """Where α starts."""
    alpha_lr: PerRow[Positive] = 2e-3
    """The most that ln α moves in an update."""
    policy_delay: PositiveCount = 2
    """Critic updates for each update of the actor and the targets."""


class StrideNetOptions(SoftNetOptions, TargetOptions):
    pass


@register
class Stride(OffPolicyActorCritic):
    """A distributional critic on n-step returns, with held exploration noise. It is what Auto usually chooses."""

    Options: ClassVar[type[Options]] = StrideOptions
    NetOptions: ClassVar[type[Any]] = StrideNetOptions
    action_kinds = (*OffPolicyActorCritic.action_kinds, "Dict or Tuple")
    traceable, return_size = True, 5.0
    usual_search = OffPolicyActorCritic.usual_search | {"agent.net.optim_spec.lr__loguniform": [3e-4, 5e-3]}
    unsaved = ("choices", "support", "offsets")
    options: StrideOptions

    def __init__(self, options: StrideOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.choices, self.reals, nets = self.actions.choices, self.actions.reals, setup.nets
        head = Head(sum(self.choices) or 1, options.atoms, per_action=bool(self.choices), dueling=bool(self.choices))
        self.actor = nets.actor("policy" if self.reals else head)
        copies = 1 + options.twin_critics
        self.critic = nets.critic(head, inputs=["obs", self.reals], copies=copies) if self.reals else self.actor
        self.target = self.critic.target()
        edge = setup.rewards.return_size * _HEADROOM
        self.support = torch.linspace(-edge, edge, options.atoms, device=setup.device)
        self.offsets = torch.tensor([0, *self.choices], device=setup.device).cumsum(0)[:-1]
        self.log_alpha = (torch.zeros(setup.sessions, 1, device=setup.device) + options.init_alpha).log()
        self.clueless = torch.ones_like(self.log_alpha)
        """The least epsilon. It fades only as batches show that some steps pay better than others."""
        for_choices = self.choices and 1 + len(self.choices) * (1 + max(self.choices))
        self.keep_episode_state((for_choices or 0) + 1 + self.reals)

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        start = min(5000, max(500, max_frame // 20))
        epsilon = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.01, "end_step": max(1, max_frame // 5)}
        noise_share = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.0, "end_step": max(1, max_frame // 2)}
        return {
            "algorithm": {
                **{"training_start_step": start, "training_iter": num_envs},
                **{"explore_var_spec": epsilon, "noise_share_spec": noise_share},
            },
            "memory": {"name": "Replay", "batch_size": 128, "n_step": 3, "max_size": min(max_frame, 300_000)},
            "net": {
                **{"hid_layers": [128, 128], "layer_norm": True, "polyak_coef": 0.03},
                **{"optim_spec": {"name": "Adam", "lr": 2e-3}, "lr_scheduler_spec": {"name": "LinearToZero"}},
            },
            "env": {"normalize_reward": "auto"},
        }

    # Acting

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        scores, gaussian = self.read_policy(outputs)
        mood, for_choices, for_reals = self.episode_state.tensor_split([int(bool(self.choices)), -1 - self.reals], -1)
        longest, parts = self.options.longest_stride, []
        if self.choices:
            state = for_choices.unflatten(-1, (len(self.choices), -1))
            mood.copy_(mood.where(mood != 0, random.normal(*mood.shape[1:])))  # half of the episodes have no strides
            epsilon = (torch.maximum(self.clueless, self.scheduled["explore_var"]).unsqueeze(1) * (mood > 0))[..., None]
            noise, striding = held_noise(state, epsilon, random.gumbel, random, longest)
            drawn = scores + random.gumbel(*scores.shape[1:]) * self.scheduled["noise_share"]
            parts.append(torch.where(striding & allowed(scores), noise, drawn).argmax(-1))
        if self.reals:
            noise, _ = held_noise(for_reals, 1.0, random.normal, random, longest)
            drawn = gaussian.normal.mean + gaussian.normal.log_std.exp() * noise
            parts.append((drawn + (noise - drawn) * (self.scheduled["noise_share"] / self.reals**2)).tanh())
        return self.as_action(parts)

    def greedy(self, outputs: Tensor) -> Tensor:
        scores, gaussian = self.read_policy(outputs)
        choices = [scores.argmax(-1)] if self.choices else []
        return self.as_action([*choices, gaussian.mode()] if self.reals else choices)

    def read_policy(self, outputs: Tensor) -> tuple[Any, Any]:
        """Log-odds `[S, B, parts, choices]` for the discrete parts, and the distribution of the real ones."""
        if not self.reals:
            return self.scores(outputs), None
        scores, gaussian = outputs.tensor_split([sum(self.choices)], -1)
        return self.actions.by_part(scores) if self.choices else None, SquashedNormal(gaussian)

    def as_action(self, parts: list[Tensor]) -> Tensor:
        action = torch.cat([part.to(parts[-1].dtype) for part in parts], -1)
        return action.reshape(*action.shape[:2], *self.actions.shape)

    # Learning

    def update(self, batch: Sample, with_actor: bool = True) -> Metrics:
        with torch.no_grad():
            target = self.q_target(batch)
        choices, reals = batch.action.reshape(*batch.reward.shape, -1).tensor_split([len(self.choices)], -1)
        logits = self.chosen(self.logits(self.critic, batch.obs, reals), choices.long().unsqueeze(1))
        self.descend(loss := batch.weighted(self.q_loss(logits, target)), self.critic)
        if with_actor and self.reals:
            self.improve_policy(batch.obs)
        if self.choices:
            self.notice_rewards(batch)
        q = (logits.detach().log_softmax(-1).exp() * self.support).sum(-1).mean((1, 3))
        return {"q_loss": loss, "q": q, "td_error": ((target * self.support).sum(-1) - q).abs()}

    def notice_rewards(self, batch: Sample) -> None:
        for_ever = batch.reward / (1 - batch.discount).clamp(min=1e-3)  # the return of going on at a step's rate
        low, high = for_ever.amin(1, keepdim=True), for_ever.amax(1, keepdim=True)
        self.clueless.mul_(torch.where(high - low > 0.01 * high.abs(), 0.99, 1.0))

    def q_target(self, batch: Sample) -> Tensor:
        """The distribution `[S, B, atoms]` of r + γ (Z(s', a') - α ln π(a'|s')), by the critic that expects less."""
        if self.reals:
            reals, log_prob = self.read_policy(self.actor(batch.next_obs))[1].sample_with_log_prob(self.random)
            reward = batch.reward - batch.discount * self.log_alpha.exp() * log_prob
        else:
            reals, reward = None, batch.reward - self.options.action_gap * self.regret(batch)
        logits = self.logits(self.target, batch.next_obs, reals)
        chances = self.chosen(logits, self.best_choices(logits)).softmax(-1).mean(3)  # a mixture over the parts
        first, second = chances[:, 0], chances[:, -1]
        if self.critic.copies > 1:
            first = torch.where(((first - second) * self.support).sum(-1, keepdim=True) < 0, first, second)
        return project_onto(self.support, reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * self.support, first)

    def regret(self, batch: Sample) -> Tensor:
        """max Q(s, ·) - Q(s, a). Taking it off keeps the best choice, and widens its lead (Bellemare et al. 2016)."""
        q = self.actions.by_part(self.expected(self.target(batch.obs)))
        return (q.amax(-1, keepdim=True) - q.gather(-1, batch.action.long().view(*q.shape[:3], 1))).mean((2, 3))

    def q_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy `[S, critics, B]`. Every part learns towards the one target (Tavakoli et al. 2018)."""
        return -(target[:, None, :, None] * logits.log_softmax(-1)).sum(-1).mean(-1)

    def improve_policy(self, obs: Tensor) -> None:
        """Climbs Q - α ln π in the real parts. Any discrete parts beside them copy the critics' softmax."""
        scores, gaussian = self.read_policy(self.actor(obs))
        reals, log_prob = gaussian.sample_with_log_prob(self.random)
        logits = self.logits(self.critic.frozen, obs, reals)
        if self.choices:
            wanted = self.scores(logits).mean(1)
            q = self.options.temperature * (wanted.detach().softmax(-1) * (wanted + scores.log_softmax(-1))).sum(-1)
        else:
            q = self.expected(logits).mean(1)
        loss = self.log_alpha.exp() * log_prob - q.mean(-1)
        self.descend(loss, self.actor)
        entropy = -log_prob.detach().mean(1, keepdim=True) / self.reals
        excess = (entropy.exp() / (math.sqrt(math.tau * math.e) * self.options.target_std)).log()
        self.log_alpha.sub_(self.options.alpha_lr * excess.clamp(-1, 1)).clamp_(-14, 0)
        self.log(policy_loss=loss, entropy=entropy * self.reals, alpha=self.log_alpha.exp())

    def logits(self, critic: Any, obs: Tensor, reals: Tensor | None) -> Tensor:
        """`[S, critics, B, choices, atoms]`. Without discrete parts, there is one choice."""
        logits = critic(obs, reals) if self.reals else critic(obs)
        return logits if self.critic.copies > 1 else logits.unsqueeze(1)

    def expected(self, logits: Tensor) -> Tensor:
        """Q, the mean over the atoms. A forbidden choice keeps its low value."""
        weights = (logits - logits.detach().amax(-1, keepdim=True)).exp()
        q = (weights * self.support).sum(-1) / weights.sum(-1)
        return q.where(allowed(logits[..., 0]), FORBIDDEN) if self.choices else q

    def scores(self, logits: Tensor) -> Tensor:
        q = self.actions.by_part(self.expected(logits))
        return (q / self.options.temperature).where(allowed(q), FORBIDDEN)

    def best_choices(self, logits: Tensor) -> Any:
        """`[S, 1, B, parts]`, by the critics' mean."""
        return self.actions.by_part(self.expected(logits).mean(1, keepdim=True)).argmax(-1) if self.choices else None

    def chosen(self, logits: Tensor, choices: Tensor) -> Tensor:
        """`[S, critics, B, parts, atoms]`."""
        if not self.choices:
            return logits
        return logits.gather(3, (choices + self.offsets).unsqueeze(-1).expand(*logits.shape[:3], -1, logits.shape[4]))

    def values(self, obs: Tensor) -> Tensor:
        reals = self.read_policy(self.actor(obs))[1].mode() if self.reals else None
        logits = self.logits(self.critic, obs, reals)
        return self.expected(self.chosen(logits, self.best_choices(logits))).mean((1, 3))

    @property
    @repeatable
    def warming_up(self) -> bool:
        """Strides of its untrained policy reach further than uniform actions would."""
        return False

    def faults(self) -> list[str]:
        text = f'env.normalize_reward: the atoms of {type(self).__name__} fit only the rewards of "auto". Remove it.'
        return super().faults() + [text] * (not self.setup.rewards.peak)

    def idle_settings(self) -> dict[str, str]:
        for_reals, for_choices = (
            [f"agent.algorithm.{key}" for key in keys.split()] for keys in (_FOR_REALS, _FOR_CHOICES)
        )
        return (
            super().idle_settings()
            | idle_if(not self.reals, "the actions have no real part", *for_reals)
            | idle_if(not self.choices, "the actions have no discrete part", *for_choices)
            | idle_if(bool(self.reals), "the actions have a real part", "agent.algorithm.action_gap")
            | idle_if(True, "the cross-entropy takes its place", "agent.net.loss_spec")
        )
