"""Makes a user's module fit a stack, whose rows each own their tensors and learn float32 numbers."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lab.core.errors import SpecError, describe

M = TypeVar("M", bound=nn.Module)


class _Complex(nn.Module):
    def forward(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return torch.complex(real, imaginary)

    def right_inverse(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values.real.clone(), values.imag.clone()


def with_hooks_copied(module: M, memo: dict[int, Any] | None = None) -> M:
    """A deep copy. torch's own drops the hooks of parameters."""
    own = copy.deepcopy(module, memo)
    for ours, theirs in zip(own.parameters(), module.parameters(), strict=True):
        for hook in () if ours._backward_hooks else (theirs._backward_hooks or {}).values():
            ours.register_hook(hook)
    return own


def learn_in_floats(model: nn.Module, probe: Callable[[], object]) -> None:
    """A complex parameter becomes two real ones, as torch's optimisers treat it. Others are cast, if `probe` runs so."""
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
