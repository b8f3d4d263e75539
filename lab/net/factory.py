"""Builds an algorithm's networks from the spec's `net` and `critic_net`."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast, get_args

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from lab.core import registry
from lab.core.errors import SpecError, describe_with_place, suggest
from lab.core.registry import Choice, options_of
from lab.core.state import State, Stateful, restore
from lab.net.adoption import require_unused, unshare
from lab.net.base import takes_default_init
from lab.net.heads import Head, HeadName, named_head
from lab.net.model import Model
from lab.net.network import Network
from lab.net.noise import DroppedLinear, Noise, NoisyLinear
from lab.net.observer import Observer, Reader
from lab.net.optimizers import Optimizer
from lab.net.options import CriticOptions, PolicyHeadOptions, TrainingOptions
from lab.net.stack import Stack
from lab.net.stepper import new_stepper
from lab.net.torch_optimizer import OptimizerSpec
from lab.ops.streams import Purpose, derive_seed
from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf

_NetChoice = Choice[TrainingOptions]


def is_dueling(body: _NetChoice | None) -> bool:
    return bool(body and getattr(body.cls, "dueling", False))  # a body need not be a Net


@dataclass
class NetFactory(Stateful):
    """It also checkpoints what it built, wherever the algorithm keeps it.

    A net's `inputs` are its arguments, in order. First come "obs", for the keys of the observation that the spec gives
    it, or other keys as "obs.<key>"; all of those are one argument. Then come "action", or the size of a vector.
    """

    stored = ""

    net: _NetChoice | None
    critic_net: _NetChoice | None
    observer: Observer
    actions: Actions
    seeds: Sequence[int]
    device: torch.device
    own_keys: bool = True
    """Whether the observation's keys `policy` and `critic` are each for one net, where the spec does not say."""
    built: list[Network] = field(default_factory=list)
    noise: Noise = field(default_factory=Noise)

    def __post_init__(self) -> None:
        # An algorithm that does not offer these keys gets their defaults.
        keys = self.net and self.net.added
        self.policy_keys = keys if isinstance(keys, PolicyHeadOptions) else PolicyHeadOptions()
        self.critic_keys = keys if isinstance(keys, CriticOptions) else CriticOptions()
        known, whole = self.observer.layout.by_key, set(self.observer.layout.leaves)
        paired = self.own_keys and known.keys() >= {"policy", "critic"}
        self.actor_reads = self._named("net") or whole - set(known["critic"] if paired else ())
        self.critic_reads = self._named("critic_net") or (whole - set(known["policy"]) if paired else self.actor_reads)

    def actor(self, *heads: Head | HeadName, noisy_std: float = 0.0) -> Network:
        """The net that acts. Its first head is what `act` and `greedy` receive. `noisy_std` is a noisy net's σ₀."""

        def add_noise(model: Model) -> None:
            if noisy_std:
                model.wrap_hidden(noisy := partial(NoisyLinear, noise=self.noise, std=noisy_std))
                model.output = noisy(cast(nn.Linear, model.output))

        optimizer = self.critic_keys.actor_optim_spec or (self.net.added.optim_spec if self.net else None)
        return self._build("actor", self.net, heads, ["obs"], optimizer, 1, add_noise)

    def critic(
        self,
        *heads: Head | HeadName,
        inputs: Sequence[str | int] = ("obs",),
        copies: int = 1,
        spectral_norm: bool = False,
        dropout: float = 0.0,
        **changes: Any,
    ) -> Network:
        """A net from `critic_net`, or else from `net` with `changes` to those options that its body has."""

        def regularize(model: Model) -> None:
            if spectral_norm:
                if not (linear := [module for module in model.body.modules() if isinstance(module, nn.Linear)]):
                    raise SpecError(
                        "agent.algorithm.spectral_norm: the critic has no hidden linear layer. Turn it off."
                    )
                nn.utils.parametrizations.spectral_norm(linear[-1])
            if dropout and not model.wrap_hidden(partial(DroppedLinear, noise=self.noise, rate=dropout)):
                raise SpecError(
                    "agent.algorithm.critic_dropout: the critic has no hidden nn.Linear in a Sequential. Turn it off."
                )

        assert self.net, "an algorithm without a net has no critic"
        body = self.critic_net or self.net.with_options(changes)
        optimizer = self.critic_keys.critic_optim_spec or body.added.optim_spec
        return self._build("critic", body, heads, inputs, optimizer, copies, regularize)

    def extra(
        self,
        name: str,
        *heads: Head | HeadName,
        inputs: Sequence[str | int] = ("obs",),
        optimizer: Optimizer | Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        copies: int = 1,
    ) -> Network:
        """Another net, such as a model of the env. Without an `optimizer` of its own, it is never trained.

        `optimizer` is written as an `optim_spec`. `body` is a net's `type` with its keys. By default it is
        `agent.net`'s, or an MLPNet if there is no observation among the `inputs`.
        """
        assert self.net, "an algorithm without a net has no extra one"
        observes = self._reader(name, inputs).layout.leaves
        choice, keys = self.net, dict(body or ({} if observes else {"type": "MLPNet"}))
        try:
            if keys:
                kind, cls = registry.find("net", keys.pop("type", choice.name))
                spared = {} if cls is choice.cls or takes_default_init(cls) else {"init_fn": None}
                choice = Choice(kind, cls, options_of(cls).model_validate(keys), choice.added.model_copy(update=spared))
            rule = None if optimizer is None else TypeAdapter(OptimizerSpec).validate_python(optimizer)
        except ValueError as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise SpecError(f"agent.algorithm: the body or the optimiser of its net {name!r}: {cause}") from None
        return self._build(name, choice, heads, inputs, rule, copies, lambda model: None)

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

    def row_parts(self) -> list[Any]:
        stacks = [(each, "stack") for net in self.built for each in (net, *net.targets)]
        return [self.observer, *stacks, *(net.stepper for net in self.built)]

    def _named(self, block: str) -> list[Leaf]:
        """The leaves under the keys that this block of the spec has as its `inputs`."""
        known, choice = self.observer.layout.by_key, getattr(self, block)
        keys = (choice and choice.added.inputs) or ()
        for key in (key for key in keys if key not in known):
            fix = suggest(key, known) if known else "It is one array, and no Dict, so remove this setting."
            raise SpecError(f"agent.{block}.inputs: the observation has no key {key!r}. {fix}")
        return [leaf for key in keys for leaf in known[key]]

    def _reader(self, name: str, inputs: Sequence[Any]) -> Reader:
        known: dict[Any, Any] = {f"obs.{key}": leaves for key, leaves in self.observer.layout.by_key.items()}
        known["obs"], leaves, others = self.critic_reads if name == "critic" else self.actor_reads, [], []
        for entry in inputs or [None]:
            if entry == "action" or (hasattr(entry, "__index__") and operator.index(entry) > 0):
                others.append(self.actions if entry == "action" else operator.index(entry))
            elif isinstance(entry, str) and entry in known and not others:
                leaves += known[entry]
            else:
                raise SpecError(
                    f"agent.algorithm: its net {name!r} cannot have the inputs {inputs!r}. List any of "
                    f"{sorted(known)} first, and then 'action' or sizes."
                )
        return Reader(self.observer, leaves, others)

    def _build(
        self,
        name: str,
        body: _NetChoice | None,
        heads: Sequence[Head | HeadName],
        inputs: Sequence[str | int],
        optimizer: Optimizer | None,
        copies: int,
        adapt: Callable[[Model], None],
    ) -> Network:
        index, rows = len(self.built), [(seed, twin) for seed in self.seeds for twin in range(copies)]
        if "action" not in inputs and any(head.takes_action for head in self._heads(name, body, heads).values()):
            inputs = [*inputs, "action"]
        reader = self._reader(name, inputs)
        if body and self.observer.layout.has_image and not reader.layout.has_image:  # they are for another net's keys
            body = body.with_options({"conv_hid_layers": []})

        def model(seed: int) -> Model:
            own, shape = self._heads(name, body, heads, seed), reader.inputs
            if body is None:
                return Model(None, shape, own)
            acting, judging = self.policy_keys.actor_init_std, self.critic_keys.critic_init_std
            gains = [acting if head.startswith(("policy", "action")) else judging for head in own]
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                originals = unshare(layers := body.cls(body.options, shape), sample)
                made = Model(layers, shape, own, body.added.out_layer_activation)
                require_unused(originals, made.probe)
                made.initialize(body.added.init_fn, body.get("hid_layers_activation") or "relu", gains)
                adapt(made)
            return made

        def stack(*reset: int) -> Stack:
            models = [model(derive_seed(seed, Purpose.WEIGHTS, index, twin, *reset)) for seed, twin in rows]
            draws = [derive_seed(seed, Purpose.DROPOUT, index, twin) for seed, twin in rows]
            return Stack(models, usual, draws, self.device, self.noise)

        try:
            with torch.random.fork_rng(devices=[]):
                sample: Any = body and body.cls(body.options, reader.inputs)  # to see what all bodies share
            usual = model(0).attributes()
            net = Network(name, stack, reader, copies)
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(
                f"agent.net: {body and body.name} cannot be built for inputs of shape {reader.inputs.shape} "
                f"({describe_with_place(error)})."
            ) from error
        if body and optimizer:
            keys, shapes = body.added, list(net.stack.shapes.values())
            net.stepper = new_stepper(net.stack.params, shapes, optimizer, keys.lr_scheduler_spec, keys.clip_grad_val)
        self.built.append(net)
        return net

    def _heads(
        self, net: str, body: _NetChoice | None, wanted: Sequence[Head | HeadName], seed: int = 0
    ) -> dict[str, Head]:
        """By their names in a policy file. One of the user's own counts as the policy if it acts, else as a value."""
        heads: dict[str, Head] = {}
        dueling = is_dueling(body)
        for index, given in enumerate(wanted):
            if isinstance(given, Head):
                name, head = (
                    "policy" if net == "actor" and not index else "value",
                    given.for_session(derive_seed(seed, index)),
                )
                if dueling and head.per_action and head.dueling is None and type(head).forward is Head.forward:
                    head.dueling, head.size = True, head.size + math.prod(head.shape[1:])
            elif given in get_args(HeadName):
                name, head = given, named_head(given, self.actions, dueling, self.policy_keys.log_std_init)
            else:
                raise SpecError(f"agent.algorithm: {given!r} is not a head. Give a lab.Head, or {get_args(HeadName)}.")
            own = isinstance(given, Head) and head.per_action
            if own and (self.actions.continuous or head.shape[:1] != (self.actions.size,)):
                raise SpecError("agent.algorithm: a head with per_action has the discrete choices as its first axis.")
            heads[f"{name}_{index}" if name in heads else name] = head
        return heads
