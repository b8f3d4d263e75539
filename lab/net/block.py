"""Runs any modules for all rows: under vmap, or where that would fail or differ, in a loop over the rows."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.vmap import vmap_increment_nesting
from torch.backends import cudnn

from lab.core.state import copied, equal
from lab.net.forms import Forms
from lab.net.model import own_attributes, run_layers
from lab.net.noise import Draws
from lab.ops.streams import Streams

Result = tuple[Tensor, Any]
"""The output, and the recurrent state or None."""


@dataclass
class Batching:
    """How a block has to be run, as was observed."""

    why_loop: str = ""
    seeded: bool = False
    """Whether its draws cannot be served from streams, so that each row seeds torch's generator."""
    draws: tuple[bool, ...] = (True, True)
    """Whether it draws at rest, and in training or with the noise on."""
    formed: bool = True
    """Whether it calls anything that has a form. Looking for those slows all its other calls."""
    aliased: bool = True
    """Whether it reaches a parameter other than as a module's attribute, as through a list or a closure."""

    def loop(self, reason: str, seeded: bool = False) -> None:
        self.why_loop, self.seeded = self.why_loop or reason, self.seeded or seeded


class LayerBlock:
    """`rows` has each row's own modules. `homes` gives the stacked tensor for the id of each tensor of the first."""

    stored = ""

    def __init__(
        self, rows: Sequence[Sequence[nn.Module]], homes: Mapping[int, Tensor], method: Batching, stack: Any
    ) -> None:
        self.rows, self.method, self.stack = rows, method, stack
        self.parts = [list(nn.ModuleList(layers).modules()) for layers in rows]
        tables: Any = [[table for part in row for table in (part._parameters, part._buffers)] for row in self.parts]
        self.places = [[(table, name) for table in row for name in table if table[name] is not None] for row in tables]
        self.homes = [homes[id(table[name])] for table, name in self.places[0]]
        self.fixed = [home.detach() for home in self.homes]
        self.seen: set[str] = set()

    def __call__(self, x: Tensor, state: Tensor | None, first: Tensor | None, training: bool | None) -> Result:
        """With None for `training`, this is a trial, which fills in `method`."""
        inputs, method, draws = [x, state, first, *(self.homes if training else self.fixed)], self.method, None
        if training is None:
            return self._try(inputs)
        if not method.seeded and (method.draws[0] or method.draws[training or self.stack.noise.loud]):
            random = self.stack.noise.random or Streams(self.stack.next_seeds(training), x.device, block=0)
            draws = Draws(random, len(x))
        if method.why_loop:
            return self._loop(inputs, training, draws)
        try:
            return self._vmap(inputs, training, draws)
        except RuntimeError as error:  # in a branch that the trial did not take
            result = self._seeded_loop(inputs, training)
            method.loop(_reason(error), seeded=True)
            return result

    def note(self) -> str:
        names = ", ".join(dict.fromkeys(type(layer).__name__ for layer in self.rows[0]))
        how = "runs once for each session, uncompiled" if self.method.seeded else "runs once for each session"
        return self.method.why_loop and f"{names} {how}, since {self.method.why_loop}."

    def _vmap(self, inputs: list[Any], training: bool, draws: Draws | None) -> Result:
        """`torch.func.vmap`, without the cost of its checks."""
        with vmap_increment_nesting(len(self.rows), "different" if draws else "error") as level:
            forms = Forms(self.seen, level, len(self.rows), draws)
            x, state = self._run(0, list(map(forms.hide_rows, inputs)), training, forms)
            return forms.show_rows(x), forms.show_rows(state)

    def _loop(self, inputs: list[Any], training: bool, draws: Draws | None) -> Result:
        if self.method.seeded:
            return self._seeded_loop(inputs, training)
        with draws or nullcontext():
            return self._each_row(inputs, training, draws.begin_row if draws else lambda row: None)

    def _seeded_loop(self, inputs: list[Any], training: bool) -> Result:
        x, seeds = inputs[0], self.stack.next_seeds(training)
        generator = torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator
        before = generator.get_state()
        try:
            return self._each_row(inputs, training, lambda row: generator.manual_seed(seeds[row]))
        finally:
            generator.set_state(before)  # a change would be taken for an env's draw

    def _each_row(self, inputs: list[Any], training: bool, begin: Callable[[int], object]) -> Result:
        results = []
        for row, own in enumerate(zip(*(itertools.repeat(None) if x is None else x.unbind() for x in inputs))):  # noqa: B905
            begin(row)
            results.append(self._run(row, own, training, Forms(self.seen)))
        x, state = (
            None if each[0] is None else torch.stack(each) if len(each) > 1 else each[0].unsqueeze(0)
            for each in zip(*results, strict=True)
        )
        return x, state  # type: ignore[return-value]

    def _run(self, row: int, inputs: Sequence[Any], training: bool, forms: Forms) -> Result:
        """One row's modules with these tensors in place of their own. They are left as they were found."""
        (x, state, first, *homes), places, layers = inputs, self.places[row], self.rows[row]
        own = [table[name] for table, name in places]
        lent = [home if forms.level or home.requires_grad else home.detach() for home in homes]  # `.data` may be set
        caches = [(vars(part), dict(vars(part))) for part in self.parts[row] if isinstance(part, nn.RNNBase)]
        try:
            for (table, name), values in zip(places, lent, strict=True):
                table[name] = values
            for layer in layers if training else ():
                layer.train()
            forms.aliases = dict(zip(map(id, own), lent, strict=True)) if self.method.aliased else {}
            needed = forms.draws or forms.aliases or self.method.formed or not forms.level
            with (
                forms if needed else nullcontext(),
                cudnn.flags(enabled=False) if caches and x.is_cuda else nullcontext(),  # it would move the weights
            ):
                result = run_layers(layers, x, state, first)
            for (table, name), home, values in zip(places, homes, lent, strict=True):
                if table[name] is not values or (not forms.level and values.data_ptr() != home.data_ptr()):
                    home.detach().copy_(table[name].detach())
            return result
        finally:
            for layer in layers if training else ():
                layer.eval()
            for (table, name), values in zip(places, own, strict=True):
                table[name] = values
            for attributes, kept in caches:
                attributes.update(kept)

    def _try(self, inputs: list[Any]) -> Result:
        """The loop is right for any module. vmap is taken if it gives the same, both at rest and in training."""
        method, drew, rows, device = self.method, list[bool](), len(self.rows), inputs[0].device

        def run(way: Callable[..., Result], training: bool) -> tuple[Tensor, Any, Draws]:
            draws = Draws(Streams(range(rows), device, block=0), rows)
            with self.stack.noise.on(draws.random, loud=training), torch.random.fork_rng([]):
                return *way([x if x is None else x.clone() for x in inputs], training, draws), draws

        for home in (home.detach() for home in self.homes if home.requires_grad):  # zeros would hide a difference
            home += 0.01 * torch.arange(home[0].numel(), device=device).cos().view(home.shape[1:])
        for training in (False, True):
            x, state, draws = run(self._loop, training)
            drew.append(draws.drew)
            before = [(dict(vars(part)), copied(own_attributes(part))) for part in self.parts[0]]
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")  # torch's own, slower loop
                    found = run(self._vmap, training)[0]
            except Exception as error:
                method.loop(draws.obstacle or _reason(error), bool(draws.obstacle) or "data pointer" in str(error))
                continue
            for part, (old, saved) in zip(self.parts[0], before, strict=True):
                replaced = [name for name, value in vars(part).items() if value is not old.get(name)]
                for name in replaced or [
                    key for key, x in own_attributes(part).items() if not equal(saved.get(key), x)
                ]:
                    method.loop(f"it sets self.{name}")
            if not x.is_meta and (found - x).nan_to_num().abs().max() > 1e-3 * x.nan_to_num().abs().max() + 1e-6:
                method.loop("its sessions differ in something that is neither a parameter nor a buffer")
        method.draws, method.formed, method.aliased = tuple(drew), "form" in self.seen, "alias" in self.seen
        return x, state


def _reason(error: Exception) -> str:
    text = str(error).replace("There is a performance drop because we have not yet implemented", "it lacks")
    first = text.partition(". ")[0].rstrip(".")
    return text if isinstance(error, NotImplementedError) else f"vmap cannot batch it: {first}"
