"""Runs any modules for all rows: under vmap, or where that would fail or differ, in a loop over the rows."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import _vmap_decrement_nesting, _vmap_increment_nesting
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.backends import cudnn

from lab.core.errors import RunError
from lab.core.state import State, copied, equal
from lab.net.forms import Forms
from lab.net.model import hooks_backward, own_attributes, run_layers
from lab.net.noise import Draws
from lab.ops.streams import Streams

_Result = tuple[Tensor, Any]
"""The output, and the recurrent state or None."""
_ENGINE: Any = torch.autograd.Variable._execution_engine
_CHECKPOINT = "it uses torch.utils.checkpoint, or other hooks on saved tensors"
ROWS_DIFFER = "its sessions differ in something that is neither a parameter nor a buffer"
FROZEN_LATER = (
    "agent.net: requires_grad of its parameter {} changed during the run, but what is trained is fixed when a net is "
    "built. Leave it trainable, and detach what it computes while it should stay as it is."
)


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
        if not self.why_loop or seeded > self.seeded:
            self.why_loop, self.seeded = reason, seeded


class _Apart(torch.autograd.Function):
    """The same memory, but no view: a module may change its weights in place, and that is no change to other rows."""

    @staticmethod
    def forward(ctx: Any, row: Tensor) -> Tensor:
        return row.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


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
        self.own = [[table[name] for table, name in row] for row in self.places]
        self.recurrent = [[part for part in row if isinstance(part, nn.RNNBase)] for row in self.parts]
        self.homes = [homes[id(values)] for values in self.own[0]]
        self.fixed = [home.detach() for home in self.homes]
        self.seen: set[str] = set()

    def __call__(self, x: Tensor, state: Tensor | None, first: Tensor | None, training: bool | None) -> _Result:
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

    def _vmap(self, inputs: list[Any], training: bool, draws: Draws | None) -> _Result:
        """`torch.func.vmap`, without the cost of its checks."""
        level = _vmap_increment_nesting(len(self.rows), "different" if draws else "error")
        try:
            forms = Forms(self.seen, level, len(self.rows), draws)
            with disable_saved_tensors_hooks(_CHECKPOINT) if torch.is_grad_enabled() else nullcontext():
                x, state = self._run(0, list(map(forms.hide_rows, inputs)), training, forms)
            return forms.show_rows(x), forms.show_rows(state)
        finally:
            _vmap_decrement_nesting()

    def _loop(self, inputs: list[Any], training: bool, draws: Draws | None) -> _Result:
        if self.method.seeded:
            return self._seeded_loop(inputs, training)
        with draws or nullcontext():
            return self._each_row(inputs, training, draws.begin_row if draws else lambda row: None)

    def _seeded_loop(self, inputs: list[Any], training: bool) -> _Result:
        x, seeds = inputs[0], self.stack.next_seeds(training)
        generator = torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator
        before = generator.get_state()
        try:
            return self._each_row(inputs, training, lambda row: generator.manual_seed(seeds[row]))
        finally:
            generator.set_state(before)  # a change would be taken for an env's draw

    def _each_row(self, inputs: list[Any], training: bool, begin: Callable[[int], object]) -> _Result:
        results = []
        for row, own in enumerate(zip(*(itertools.repeat(None) if x is None else x.unbind() for x in inputs))):  # noqa: B905
            begin(row)
            results.append(self._run(row, own, training, Forms(self.seen)))
        x, state = (
            None if each[0] is None else torch.stack(each) if len(each) > 1 else each[0].unsqueeze(0)
            for each in zip(*results, strict=True)
        )
        return x, state  # type: ignore[return-value]

    def _run(self, row: int, inputs: Sequence[Any], training: bool, forms: Forms) -> _Result:
        """One row's modules with these tensors in place of their own. They are left as they were found."""
        (x, state, first, *homes), places, own = inputs, self.places[row], self.own[row]
        lent = homes if forms.level else [_Apart.apply(home) if home.requires_grad else home.data for home in homes]
        starts = None if forms.level else [values.data_ptr() for values in lent]  # `.data` may be set
        forms.aliases = dict(zip(map(id, own), lent, strict=True)) if self.method.aliased else {}
        needed = forms.draws or forms.aliases or self.method.formed or not forms.level
        take_back = self._lend(row, lent, training)
        try:
            with (
                forms if needed else nullcontext(),
                cudnn.flags(enabled=False) if self.recurrent[row] and x.is_cuda else nullcontext(),  # it moves weights
            ):
                result = run_layers(self.rows[row], x, state, first)
            for index, ((table, name), values) in enumerate(zip(places, lent, strict=True)):
                if values.requires_grad and isinstance(own[index], nn.Parameter) and not own[index].requires_grad:
                    raise RunError(FROZEN_LATER.format(name))
                if table[name] is not values or (starts and values.data_ptr() != starts[index]):
                    (homes[index].data if starts else values.detach()).copy_(table[name].detach())
        finally:
            take_back()
        if "checkpoint" in self.seen:  # backward runs the modules again, and has to find them as forward did
            for output in (y for y in result if y is not None and y.requires_grad):
                output.register_hook(lambda _: _ENGINE.queue_callback(self._lend(row, lent, training)))
        return result

    def _lend(self, row: int, tensors: Sequence[Tensor], training: bool) -> Callable[[], None]:
        """Returns what undoes it."""
        places, layers = self.places[row], self.rows[row]
        caches = [(vars(part), part._flat_weights, part._flat_weight_refs) for part in self.recurrent[row]]

        def take_back() -> None:
            for layer in layers if training else ():
                layer.eval()
            for (table, name), values in zip(places, self.own[row], strict=True):
                table[name] = values
            for attributes, weights, references in caches:
                attributes.update(_flat_weights=weights, _flat_weight_refs=references)

        for (table, name), values in zip(places, tensors, strict=True):
            table[name] = values
        for layer in layers:
            if training or layer.training:
                layer.train(training)
        return take_back

    def _try(self, inputs: list[Any]) -> _Result:
        """The loop is right for any module. vmap is taken if it gives the same, both at rest and in training."""
        method, drew, rows, device = self.method, list[bool](), len(self.rows), inputs[0].device

        def run(way: Callable[..., _Result], training: bool) -> tuple[Tensor, Any, Draws]:
            draws = Draws(Streams(range(rows), device, block=0), rows)
            with (
                self.stack.noise.on(draws.random, loud=training),
                torch.random.fork_rng([]),
                torch.set_grad_enabled(training),
            ):
                return *way([x if x is None else x.clone() for x in inputs], training, draws), draws

        for home in (home.detach() for home in self.homes if home.requires_grad):  # zeros would hide a difference
            home += 0.01 * torch.arange(home[0].numel(), device=device).cos().view(home.shape[1:])
        inputs = [inputs[0].detach().requires_grad_(inputs[0].is_floating_point()), *inputs[1:3], *self.homes]
        for training in (False, True):
            x, state, draws = run(self._loop, training)
            drew.append(draws.drew)
            if "checkpoint" in self.seen:  # which replays torch's generator, and no stream
                method.loop(_CHECKPOINT, seeded=True)
            if "hook" in self.seen or any(map(hooks_backward, self.parts[0])):  # under vmap, none would be called
                method.loop("it has a hook on a gradient")
            before = [(dict(vars(part)), copied(own_attributes(part))) for part in self.parts[0]]
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")  # torch's own, slower loop
                    found = run(self._vmap, training)[0]
                for name in _changed(self.parts[0], before):
                    method.loop(f"it sets self.{name}")
                if _differ(found, x, 1e-3):
                    method.loop(ROWS_DIFFER)
                undecided = x.requires_grad and not method.why_loop
                if undecided and _differ(_slopes(found, inputs), _slopes(x, inputs), 1e-2):
                    method.loop("vmap gives it other gradients")
            except Exception as error:
                method.loop(draws.obstacle or _reason(error), bool(draws.obstacle) or "data pointer" in str(error))
        method.draws, method.formed, method.aliased = tuple(drew), "form" in self.seen, "alias" in self.seen
        return x.detach(), state if state is None else state.detach()


def _changed(parts: Sequence[nn.Module], before: Sequence[tuple[dict[str, Any], State]]) -> Iterator[str]:
    """The attributes that are other objects than before, or else hold other values."""
    for part, (old, saved) in zip(parts, before, strict=True):
        replaced = [name for name, value in vars(part).items() if value is not old.get(name)]
        yield from replaced or (key for key, x in own_attributes(part).items() if not equal(saved.get(key), x))


@torch.enable_grad()
def _slopes(output: Tensor, inputs: Sequence[Tensor | None]) -> Tensor:
    """The gradients of an uneven sum of the outputs, side by side."""
    pull = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad((output * pull).sum(), leaves, materialize_grads=True)])


def _differ(found: Tensor, expected: Tensor, share: float) -> bool:
    error, size = (x.nan_to_num().abs().max() for x in (found - expected, expected))
    return not expected.is_meta and bool(error > share * size + 1e-6)


def _reason(error: Exception) -> str:
    text = str(error).replace("There is a performance drop because we have not yet implemented", "it lacks")
    first = text.partition(". ")[0].rstrip(".")
    return text if isinstance(error, NotImplementedError) else f"vmap cannot batch it: {first}"
