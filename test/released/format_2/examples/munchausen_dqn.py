"""A variant: Munchausen DQN (Vieillard et al. 2020, equation 2)."""

import lab


@lab.register
class MunchausenDQN(lab.DQN):
    """Adds the scaled log-probability of the action to its reward, and backs up a soft maximum."""

    class Options(lab.DQN.Options):
        tau: float = 0.03
        """The temperature of the policy softmax(Q / τ)."""
        alpha: float = 0.9
        """The weight of the log-probability."""

    def q_target(self, batch: lab.Sample) -> lab.Tensor:
        tau = self.options.tau
        log_prob = lab.ops.Categorical(self.target(batch.obs) / tau).log_prob(batch.action)
        soft_maximum = tau * (self.target(batch.next_obs) / tau).logsumexp(-1)
        return batch.reward + self.options.alpha * (tau * log_prob).clamp(min=-1) + batch.discount * soft_maximum
