"""A variant: SAC with another target."""

import lab


@lab.register
class MeanSAC(lab.SAC):
    """Backs up the critics' mean, less a share of their disagreement. With a share of 1 that is SAC's minimum."""

    class Options(lab.SAC.Options):
        pessimism: float = 0.5
        """That share."""

    def q_target(self, batch: lab.Sample, next_q: lab.Tensor, next_log_prob: lab.Tensor) -> lab.Tensor:
        estimate = next_q.mean(1).lerp(next_q.amin(1), self.options.pessimism)  # axis 1 counts the critics
        return batch.reward + batch.discount * (estimate - self.alpha * next_log_prob)
