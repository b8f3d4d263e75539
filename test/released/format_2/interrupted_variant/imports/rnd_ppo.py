"""An intrinsic reward: random network distillation (Burda et al. 2019), with one value for both rewards."""

import lab


@lab.register
class RNDPPO(lab.PPO):
    """PPO that is paid for reaching observations on which a student net still misses a fixed random teacher."""

    class Options(lab.PPO.Options):
        bonus_spec: lab.Schedule = lab.Schedule(start_val=0.1, end_val=0.0)
        """The mean intrinsic reward of a rollout's steps."""
        features: int = 16
        """The size of what the student predicts."""
        student_optim_spec: lab.OptimizerSpec = {"name": "Adam", "lr": 1e-3}
        """The student's own optimiser."""

    def __init__(self, options: Options, setup: lab.Setup) -> None:
        super().__init__(options, setup)
        head = lab.Head(options.features)
        self.teacher = setup.nets.extra("teacher", head)  # with no optimiser, it never changes
        self.student = setup.nets.extra("student", head, optimizer=options.student_optim_spec)

    def train(self, rollout: lab.Rollout) -> None:
        steps = rollout.steps
        surprise = self.surprise(steps.next_obs)
        bonus = self.scheduled["bonus"] * surprise / (surprise.mean(1, keepdim=True) + 1e-8)
        super().train(rollout._replace(steps=steps._replace(reward=steps.reward + bonus)))
        self.optimize(self.distil, steps.next_obs)

    def distil(self, obs: lab.Tensor) -> dict[str, lab.Tensor]:
        self.descend(loss := self.surprise(obs), self.student)
        return {"student_loss": loss}

    def surprise(self, obs: lab.Tensor) -> lab.Tensor:
        return (self.student(obs) - self.teacher.frozen(obs)).square().mean(-1)
