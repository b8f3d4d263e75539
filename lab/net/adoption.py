"""Makes a user's module fit a stack, whose rows each own their tensors and learn float32 numbers."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lab.core.errors import SpecError, describe

_M = TypeVar("_M", bound=nn.Module | Tensor)


class _Complex(nn.Module):
    def forward(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return torch.complex(real, imaginary)

    def right_inverse(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values.real.clone(), values.imag.clone()


def with_hooks_copied(thing: _M, memo: dict[int, Any] | None = None) -> _M:
    """A deep copy. torch's own drops the hooks of parameters."""
    own = copy.deepcopy(thing, memo)
    tensors: Any = (x.parameters() if isinstance(x, nn.Module) else [x] for x in (own, thing))
    for ours, theirs in zip(*tensors, strict=True):
        for hook in () if ours._backward_hooks else (theirs._backward_hooks or {}).values():
            ours.register_hook(hook)
    return own


def unshare(body: nn.Module, other: nn.Module) -> list[Tensor]:
    """Gives `body` its own copy of what another body has too, as of a module that was built once, at import.

    Returns the trainable originals.
    """
    holders = (part for part in other.modules() if any(True for _ in chain(part.parameters(), part.buffers())))
    shared, memo = set(map(id, (*holders, *other.parameters(), *other.buffers()))), dict[int, Any]()
    if shared.isdisjoint(map(id, chain(body.parameters(), body.buffers()))):
        return []
    originals: list[Tensor] = [x for x in body.parameters() if id(x) in shared and x.requires_grad]

    def own(value: Any) -> Any:
        if type(value) in (list, tuple, dict):
            items = dict(value) if type(value) is dict else dict(enumerate(value))
            found = {key: own(item) for key, item in items.items()}
            if any(found[key] is not item for key, item in items.items()):
                return found if type(value) is dict else type(value)(found.values())
        return with_hooks_copied(value, memo) if id(value) in shared else value

    for part in [part for part in body.modules() if id(part) not in shared]:
        vars(part).update(own(vars(part)))
    return originals


def require_unused(originals: Sequence[Tensor], probe: Callable[[], Tensor]) -> None:
    """Or the copies would be trained, and never read."""
    with torch.enable_grad():
        total = probe().sum() if originals else torch.zeros(())
    if total.requires_grad and any(x is not None for x in torch.autograd.grad(total, originals, allow_unused=True)):
        raise SpecError(
            "agent.net: it holds a trainable module that was built outside it, and calls it by its global name. "
            "Each session trains a copy, so call it through the attribute that holds it."
        )


def learn_in_floats(model: nn.Module, probe: Callable[[], object]) -> None:
    """A complex parameter becomes two real ones, as in torch's optimisers. Others are cast, if `probe` runs so."""
    named = dict(model.named_parameters(remove_duplicate=False))
    odd = {path: x for path, x in named.items() if x.requires_grad and x.dtype is not torch.float32}
    uses = Counter(map(id, odd.values()))
    for path in (path for path, values in named.items() if values._post_accumulate_grad_hooks):
        raise SpecError(f"agent.net: the lab never fills {path}.grad, so its hook would not run. Use register_hook.")
    for path, values in odd.items():
        refusal = f"agent.net: its parameter {path} is {values.dtype}, and nets learn in float32"
        if not values.is_complex():
            values.data = values.data.float()
        elif values.dtype is torch.complex64 and uses[id(values)] == 1 and not values._backward_hooks:
            owner, _, name = path.rpartition(".")
            parametrize.register_parametrization(model.get_submodule(owner), name, _Complex())
        else:
            raise SpecError(f"{refusal}. Keep two real parameters, and join them in forward with torch.complex.")
    try:
        if odd:
            probe()
    except RuntimeError as error:
        raise SpecError(
            f"{refusal}, in which this one fails ({describe(error)}). Leave its parameters float32, and cast them "
            "in forward, as in F.linear(x.double(), self.weight.double())."
        ) from None
