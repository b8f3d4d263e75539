"""Builds an algorithm's networks from the spec's `net` and `critic_net`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from lab.errors import SpecError, describe
from lab.net.model import Head, Heads, Model
from lab.net.network import Network, with_action
from lab.net.observer import Observer
from lab.net.stack import Stack
from lab.net.stepper import Stepper
from lab.ops.streams import Purpose, derive_seed
from lab.registry import Choice
from lab.spaces.actions import Actions
from lab.state import State, Stateful, restore


@dataclass
class NetFactory(Stateful):
    """It also checkpoints what it built, wherever the algorithm keeps it."""

    net: Choice | None
    critic_net: Choice | None
    observer: Observer
    actions: Actions
    seeds: Sequence[int]
    device: torch.device
    built: list[Network] = field(default_factory=list)

    def saved_attributes(self) -> dict[str, Any]:
        return {
            f"{index}_{net.name}": {
                "stack": net.stack,
                "stepper": net.stepper,
                "targets": [t.stack for t in net.targets],
            }
            for index, net in enumerate(self.built)
        }

    def load_state_dict(self, state: State) -> None:
        restore(self.saved_attributes(), state)

    def actor(self, *heads: Head) -> Network:
        """The net that acts. Its first head is what `act` and `greedy` receive."""
        optimizer = getattr(self.net and self.net.options, "actor_optim_spec", None)
        return self._network("actor", self.net, heads, optimizer, 1, False)

    def critic(self, *heads: Head, copies: int = 1, spectral_norm: bool = False, **changes: Any) -> Network:
        """A net from `critic_net`, or else from `net` with `changes` to those options that its body has."""
        assert self.net, "an algorithm without a net has no critic"
        known = {key: value for key, value in changes.items() if hasattr(self.net.options, key)}
        choice = self.critic_net or self.net._replace(options=self.net.options.model_copy(update=known))
        optimizer = getattr(self.net.options, "critic_optim_spec", None)
        return self._network("critic", choice, heads, optimizer, copies, spectral_norm)

    def _network(
        self, name: str, choice: Choice | None, heads: Sequence[Head], optimizer: Any, copies: int, spectral_norm: bool
    ) -> Network:
        index = len(self.built)

        def build() -> Stack:
            rows = [(seed, copy) for seed in self.seeds for copy in range(copies)]
            models = [
                self._model(choice, heads, derive_seed(s, Purpose.WEIGHTS, index, c), spectral_norm) for s, c in rows
            ]
            return Stack(models, [derive_seed(s, Purpose.DROPOUT, index, c) for s, c in rows], self.device)

        stepper = None
        if choice:
            options = choice.options
            stepper = partial(
                Stepper,
                optimizer=optimizer or options.optim_spec,
                scheduler=options.lr_scheduler_spec,
                clip=options.clip_grad_val,
            )
        try:
            self.built.append(Network(name, build, self.observer, copies, stepper))
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(
                f"agent.net: {choice and choice.name} cannot be built for inputs of shape {self.observer.inputs.shape} "
                f"({describe(error)})."
            ) from error
        return self.built[-1]

    def _model(self, choice: Choice | None, heads: Sequence[Head], seed: int, spectral_norm: bool) -> Model:
        inputs = self.observer.inputs
        if choice is None or self.net is None:
            return Model(None, inputs, Heads(heads, self.actions, False, None))
        if "q" in heads and self.actions.continuous:
            inputs = with_action(inputs, self.actions.size)
        options, shared = choice.options, self.net.options
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layout = Heads(
                heads, self.actions, getattr(choice.cls, "dueling", False), getattr(shared, "log_std_init", None)
            )
            model = Model(choice.cls(options, inputs), inputs, layout, options.out_layer_activation)
            gains = [
                getattr(shared, "actor_init_std" if head in ("policy", "action") else "critic_init_std", None)
                for head in heads
            ]
            model.initialize(options.init_fn, getattr(options, "hid_layers_activation", "relu"), gains)
            if spectral_norm:
                linear = [module for module in model.body.modules() if isinstance(module, nn.Linear)]
                if not linear:
                    raise SpecError(
                        "agent.algorithm.spectral_norm: the critic has no hidden linear layer. Turn it off."
                    )
                nn.utils.parametrizations.spectral_norm(linear[-1])
        return model
