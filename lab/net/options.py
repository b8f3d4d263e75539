"""The keys of `agent.net` that are not the body's. An algorithm combines the groups that it acts on."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lab.core.options import Fraction, Options, PerRow, Positive, PositiveCount, Real, idle_if, key_error, match_name
from lab.net.base import Activation
from lab.net.optimizers import Adam
from lab.net.torch_optimizer import OptimizerSpec
from lab.ops.losses import LossSpec, MSELoss
from lab.ops.schedules import RateSchedulerSpec

INITIALISERS = ("orthogonal_", "xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_")
_Initialiser = Annotated[str, BeforeValidator(lambda name: match_name(f"{str(name).rstrip('_')}_", INITIALISERS))]
_Keys = Annotated[
    list[str], Field(min_length=1), BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)
]


class TrainingOptions(Options):
    """Keys of any net that is trained."""

    inputs: _Keys | None = None
    """The keys of a Dict observation that this net reads, with dots for nested ones.

    Null: the actor reads all keys, and the critic those of the actor. Where there are keys `policy` and `critic`, each
    net leaves out the other's.
    """
    init_fn: _Initialiser | None = None
    """A `torch.nn.init` function for all weights, with the activation's gain; biases start at 0. Null: torch's own."""
    out_layer_activation: Activation | None = None
    """An activation on the net's outputs."""
    optim_spec: PerRow[OptimizerSpec] = Adam()
    """The optimiser: one of the lab's, or any other of `torch.optim`."""
    lr_scheduler_spec: PerRow[RateSchedulerSpec | None] = None
    """How the learning rate changes with the frame."""
    clip_grad_val: PerRow[Positive | None] = None
    """A limit on the L2 norm of each session's gradient for this net."""


class NetOptions(TrainingOptions):
    """Keys of every algorithm's `agent.net`."""

    normalize: bool = True
    """Divide pixels by 255."""
    gpu: bool | Literal["auto"] = "auto"
    """Train on a GPU if there is one. True warns where there is none; auto does not."""


class RegressionOptions(Options):
    """For algorithms that fit V or Q."""

    loss_spec: LossSpec = MSELoss()
    """The loss between predicted values and their targets."""


class PolicyHeadOptions(Options):
    """For algorithms with a stochastic policy."""

    actor_init_std: Positive | None = None
    """Initialise the policy head orthogonally with this gain."""
    log_std_init: Real | None = None
    """For Box actions: learn one log standard deviation a dimension from this start. Null: the net outputs them."""


class CriticOptions(RegressionOptions):
    """For algorithms with an actor and a critic."""

    actor_optim_spec: PerRow[OptimizerSpec | None] = None
    """The actor's optimiser, in place of `optim_spec`."""
    critic_optim_spec: PerRow[OptimizerSpec | None] = None
    """The critic's optimiser, in place of `optim_spec`."""
    critic_init_std: Positive | None = None
    """Initialise the critic's head orthogonally with this gain."""


class SharedBodyOptions(NetOptions, PolicyHeadOptions, CriticOptions):
    """For algorithms whose actor and critic can be one net."""

    shared: bool = False
    """One body and one optimiser (the actor's) for both heads."""
    clip_together: bool = False
    """Apply `clip_grad_val` to the gradients of actor and critic as one vector."""

    def idle_keys(self) -> dict[str, str]:
        alone = idle_if(self.shared, "shared is on", "clip_together")
        return (
            super().idle_keys() | alone | idle_if(self.clip_grad_val is None, "clip_grad_val is null", "clip_together")
        )

    @model_validator(mode="after")
    def _one_optimiser(self) -> Self:
        if self.shared and self.critic_optim_spec:
            raise key_error(
                "critic_optim_spec", "a shared net has one optimiser. Remove this key, or set shared to false."
            )
        return self


class TargetOptions(Options):
    """For algorithms with target nets."""

    update_type: Literal["replace", "polyak"] = "polyak"
    """Copy the online net to the target, or blend it in."""
    update_frequency: PositiveCount = 1
    """Frames between target updates, with at most one for each vector step. The default is 500 with replace.

    For DDPG, TD3 and SAC, 1 means after every update of the actor.
    """
    polyak_coef: PerRow[Fraction] = 0.005
    """The online net's weight τ in a polyak update."""

    @model_validator(mode="before")
    @classmethod
    def _replace_rarely(cls, given: Any) -> Any:
        replaced = isinstance(given, dict) and given.get("update_type") == "replace"
        return {"update_frequency": 500} | given if replaced else given

    @model_validator(mode="after")
    def _target_moves(self) -> Self:
        if self.update_type == "polyak" and self.polyak_coef == 0:
            raise key_error("polyak_coef", "0 would freeze the target net, so nothing could be learned. Try 0.005.")
        return self

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(self.update_type == "replace", "update_type is replace", "polyak_coef")

    @property
    def online_share(self) -> float:
        return self.polyak_coef if self.update_type == "polyak" else 1.0
