"""An on-policy algorithm: advantage-weighted regression (Peng et al. 2019), on each rollout alone."""

import lab


@lab.register
class AWR(lab.OnPolicy):
    """Fits the policy to the actions that it took, each weighted by the exponential of its advantage."""

    class Options(lab.OnPolicy.Options):
        lam: float = 0.95
        """GAE's λ."""
        beta: float = 1.0
        """The temperature of the weights, for standardised advantages."""
        epochs: int = 4
        """Updates on each rollout."""

    class NetOptions(lab.OnPolicy.NetOptions, lab.CriticOptions, lab.PolicyHeadOptions):
        pass

    memory_kinds = ("rollout",)
    traceable = True

    def __init__(self, options: Options, setup: lab.Setup) -> None:
        super().__init__(options, setup)
        self.actor, self.critic = setup.nets.actor("policy"), setup.nets.critic("value")

    def train(self, rollout: lab.Rollout) -> None:
        """Runs without gradients. Each `optimize` is one update, which is what gets compiled."""
        steps, by_time = rollout.steps, rollout.by_time
        value, next_value = self.critic(steps.obs), self.critic(steps.next_obs)
        series = by_time(steps.reward), by_time(value), by_time(next_value), *rollout.endings
        advantage = lab.ops.gae(*series, self.options.gamma, self.options.lam).flatten(1)
        weight = (lab.ops.standardize(advantage) / self.options.beta).exp().clamp(max=20)
        for _ in range(self.options.epochs):
            self.optimize(self.update, steps.obs, steps.action, weight, value + advantage)

    def update(
        self, obs: lab.Tensor, action: lab.Tensor, weight: lab.Tensor, target: lab.Tensor
    ) -> dict[str, lab.Tensor]:
        policy_loss = -weight * self.actions.distribution(self.actor(obs)).log_prob(action)
        value_loss = self.setup.net.loss_spec(self.critic(obs), target)
        self.descend(policy_loss + value_loss, self.actor, self.critic)
        return {"policy_loss": policy_loss, "value_loss": value_loss}

    def values(self, obs: lab.Tensor) -> lab.Tensor:
        """For `lab.testing.check_probes`."""
        return self.critic(obs)
