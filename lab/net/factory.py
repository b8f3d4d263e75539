"""Builds an algorithm's networks from the spec's `net` and `critic_net`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from lab.core import registry
from lab.core.errors import SpecError, describe_with_place
from lab.core.registry import Choice, options_of
from lab.core.state import State, Stateful, restore
from lab.net.base import Net, takes_default_init
from lab.net.heads import Head, HeadName, named_head
from lab.net.model import Model
from lab.net.network import Network, with_action
from lab.net.noise import DroppedLinear, Noise, NoisyLinear
from lab.net.observer import Observer
from lab.net.optimizers import Optimizer
from lab.net.options import CriticOptions, PolicyHeadOptions, TrainingOptions
from lab.net.stack import Stack
from lab.net.stepper import new_stepper
from lab.net.torch_optimizer import OptimizerSpec
from lab.ops.streams import Purpose, derive_seed
from lab.spaces.actions import Actions

NetChoice = Choice[TrainingOptions]


def is_dueling(body: NetChoice) -> bool:
    return bool(getattr(body.cls, "dueling", Net.dueling))  # a body need not be a Net


class _Design(NamedTuple):
    name: str
    body: NetChoice | None
    heads: Sequence[Head | HeadName]
    optimizer: Optimizer | None
    copies: int = 1
    spectral_norm: bool = False
    dropout: float = 0.0
    noisy_std: float = 0.0


@dataclass
class NetFactory(Stateful):
    """It also checkpoints what it built, wherever the algorithm keeps it."""

    stored = ""

    net: NetChoice | None
    critic_net: NetChoice | None
    observer: Observer
    actions: Actions
    seeds: Sequence[int]
    device: torch.device
    built: list[Network] = field(default_factory=list)
    noise: Noise = field(default_factory=Noise)

    def __post_init__(self) -> None:
        # An algorithm that does not offer these keys gets their defaults.
        keys = self.net and self.net.added
        self.policy_keys = keys if isinstance(keys, PolicyHeadOptions) else PolicyHeadOptions()
        self.critic_keys = keys if isinstance(keys, CriticOptions) else CriticOptions()

    def actor(self, *heads: Head | HeadName, noisy_std: float = 0.0) -> Network:
        """The net that acts. Its first head is what `act` and `greedy` receive. `noisy_std` is a noisy net's σ₀."""
        optimizer = self.critic_keys.actor_optim_spec or (self.net.added.optim_spec if self.net else None)
        return self._build(_Design("actor", self.net, heads, optimizer, noisy_std=noisy_std))

    def critic(
        self,
        *heads: Head | HeadName,
        copies: int = 1,
        spectral_norm: bool = False,
        dropout: float = 0.0,
        **changes: Any,
    ) -> Network:
        """A net from `critic_net`, or else from `net` with `changes` to those options that its body has."""
        assert self.net, "an algorithm without a net has no critic"
        body = self.critic_net or self.net.with_options(changes)
        optimizer = self.critic_keys.critic_optim_spec or body.added.optim_spec
        return self._build(_Design("critic", body, heads, optimizer, copies, spectral_norm, dropout))

    def extra(
        self,
        name: str,
        *heads: Head | HeadName,
        optimizer: Optimizer | Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        copies: int = 1,
    ) -> Network:
        """Another net, such as a model of the env. Without an `optimizer` of its own, it is never trained.

        `optimizer` is written as an `optim_spec`. `body` is a net's `type` with its keys; by default, `agent.net`'s.
        """
        assert self.net, "an algorithm without a net has no extra one"
        choice, keys = self.net, dict(body or {})
        try:
            if body:
                kind, cls = registry.find("net", keys.pop("type", self.net.name))
                spared = {} if cls is self.net.cls or takes_default_init(cls) else {"init_fn": None}
                choice = Choice(
                    kind, cls, options_of(cls).model_validate(keys), self.net.added.model_copy(update=spared)
                )
            rule = None if optimizer is None else TypeAdapter(OptimizerSpec).validate_python(optimizer)
        except ValueError as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise SpecError(f"agent.algorithm: the body or the optimiser of its net {name!r}: {cause}") from None
        return self._build(_Design(name, choice, heads, rule, copies))

    @property
    def parameter_count(self) -> int:
        return sum(net.stack.params.numel() for net in self.built)

    @property
    def batched(self) -> bool:
        return all(net.stack.batched for net in self.built)

    def saved_attributes(self) -> dict[str, Any]:
        return {
            f"{index}_{net.name}": {
                "stack": net.stack,
                "stepper": net.stepper,
                "targets": [target.stack for target in net.targets],
            }
            for index, net in enumerate(self.built)
        }

    def load_state_dict(self, state: State) -> None:
        restore(self.saved_attributes(), state)

    def row_attributes(self, sessions: int) -> Iterator[tuple[object, str]]:
        yield from self.observer.row_attributes(sessions)
        for net in self.built:
            yield from ((each, "stack") for each in (net, *net.targets))
            yield from net.stepper.row_attributes(sessions) if net.stepper else ()

    def _build(self, design: _Design) -> Network:
        index, rows = len(self.built), [(seed, twin) for seed in self.seeds for twin in range(design.copies)]

        def stack(*reset: int) -> Stack:
            seeds = [derive_seed(seed, Purpose.WEIGHTS, index, twin, *reset) for seed, twin in rows]
            models = [self._model(design, seed) for seed in seeds]
            draws = [derive_seed(seed, Purpose.DROPOUT, index, twin) for seed, twin in rows]
            return Stack(models, draws, self.device, self.noise)

        try:
            net = Network(design.name, stack, self.observer, self.actions, design.copies)
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(
                f"agent.net: {design.body and design.body.name} cannot be built for inputs of shape "
                f"{self.observer.inputs.shape} ({describe_with_place(error)})."
            ) from error
        if design.body and design.optimizer:
            keys, shapes = design.body.added, list(net.stack.shapes.values())
            net.stepper = new_stepper(
                net.stack.params, shapes, design.optimizer, keys.lr_scheduler_spec, keys.clip_grad_val
            )
        self.built.append(net)
        return net

    def _model(self, design: _Design, seed: int) -> Model:
        body, inputs, heads = design.body, self.observer.inputs, self._heads(design)
        if body is None:
            return Model(None, inputs, heads)
        if any(head.takes_action for head in heads.values()):
            inputs = with_action(inputs, self.actions.size)
        gains = [
            self.policy_keys.actor_init_std
            if name.startswith(("policy", "action"))
            else self.critic_keys.critic_init_std
            for name in heads
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = Model(body.cls(body.options, inputs), inputs, heads, body.added.out_layer_activation)
            model.initialize(body.added.init_fn, body.get("hid_layers_activation") or "relu", gains)
            if design.spectral_norm:
                if not (linear := [module for module in model.body.modules() if isinstance(module, nn.Linear)]):
                    raise SpecError(
                        "agent.algorithm.spectral_norm: the critic has no hidden linear layer. Turn it off."
                    )
                nn.utils.parametrizations.spectral_norm(linear[-1])
            if design.dropout and not model.wrap_hidden(partial(DroppedLinear, noise=self.noise, rate=design.dropout)):
                raise SpecError(
                    "agent.algorithm.critic_dropout: the critic has no hidden nn.Linear in a Sequential. Turn it off."
                )
            if design.noisy_std:
                model.wrap_hidden(noisy := partial(NoisyLinear, noise=self.noise, std=design.noisy_std))
                model.output = noisy(cast(nn.Linear, model.output))
        return model

    def _heads(self, design: _Design) -> dict[str, Head]:
        """By their names in a policy file. One of the user's own counts as the policy if it acts, else as a value."""
        heads: dict[str, Head] = {}
        dueling = bool(design.body and is_dueling(design.body))
        for index, given in enumerate(design.heads):
            if isinstance(given, Head):
                name, head = "policy" if design.name == "actor" and not index else "value", copy.deepcopy(given)
                if dueling and type(head) is Head and head.per_action and head.dueling is None:
                    head = Head(*head.shape, per_action=True, dueling=True)
            elif given in get_args(HeadName):
                name, head = given, named_head(given, self.actions, dueling, self.policy_keys.log_std_init)
            else:
                raise SpecError(f"agent.algorithm: {given!r} is not a head. Give a lab.Head, or {get_args(HeadName)}.")
            own = isinstance(given, Head) and head.per_action
            if own and (self.actions.continuous or head.shape[:1] != (self.actions.size,)):
                raise SpecError("agent.algorithm: a head with per_action has the discrete choices as its first axis.")
            heads[f"{name}_{index}" if name in heads else name] = head
        return heads
