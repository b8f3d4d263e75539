"""A variant: PPO with a KL penalty in place of the clip (Schulman et al. 2017, equation 8)."""

import lab


@lab.register
class KLPPO(lab.PPO):
    """Pays for moving away from the policy that collected the rollout."""

    class Options(lab.PPO.Options):
        kl_coef: lab.PerRow[float] = 1.0
        """The weight β of the penalty."""

    def policy_loss(self, policy: lab.ops.Distribution, ratio: lab.Tensor, batch: lab.Experience) -> lab.Tensor:
        kl = ratio - 1 - ratio.log()  # its mean estimates KL(old, new)
        self.log(kl_penalty=self.options.kl_coef * kl)
        return self.options.kl_coef * kl - ratio * batch.advantage
