"""An auxiliary loss: SAC whose actor's features also learn to predict their own future (Schwarzer et al. 2021)."""

import lab


@lab.register
class LatentSAC(lab.SAC):
    """A model takes the actor's features and the action, and predicts the features of the next observation."""

    class Options(lab.SAC.Options):
        latent_coef: lab.PerRow[float] = 0.1
        """The weight of the latent-dynamics loss."""
        model_optim_spec: lab.OptimizerSpec = {"name": "Adam", "lr": 1e-3}
        """The model's own optimiser."""

    def __init__(self, options: Options, setup: lab.Setup) -> None:
        super().__init__(options, setup)
        size = self.actor.feature_size
        self.model = setup.nets.extra(
            "dynamics", lab.Head(size), inputs=[size, "action"], optimizer=options.model_optim_spec
        )
        self.target_actor = self.actor.target()  # it follows slowly, which keeps the features from collapsing

    def update(self, batch: lab.Sample, with_actor: bool = True) -> dict[str, lab.Tensor]:
        predicted = self.model(self.actor.features(batch.obs), batch.action)
        error = (predicted - self.target_actor.features(batch.next_obs).detach()).square().mean(-1)
        self.descend(self.options.latent_coef * error, self.actor, self.model)
        return super().update(batch, with_actor) | {"latent_loss": error}
