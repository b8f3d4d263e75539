"""Any optimiser of `torch.optim`, and the `optim_spec` that chooses between those and the lab's own."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, ConfigDict, SerializeAsAny, model_validator
from torch import Tensor

from lab.core.errors import describe, suggest
from lab.core.options import NonNegative, key_error, match_name, one_of
from lab.net.optimizers import OPTIMIZERS, Optimizer

TORCH_OPTIMIZERS: dict[str, Any] = {
    name: cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
}
_OURS = {model.__name__: model for model in OPTIMIZERS}


class TorchOptimizer(Optimizer):
    """Any other class of `torch.optim`, with its own keys and defaults. It runs once for each session, uncompiled."""

    model_config = ConfigDict(extra="allow")
    weight_decay: NonNegative = 0.0
    """The weight of an L2 penalty."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys_and_complete_blocks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        defaults = _defaults(given["name"])
        for key in given.keys() - {"name", *defaults}:
            if key != "weight_decay" or given[key]:  # a saved spec has that one, as 0
                raise key_error(key, f"unknown key. {suggest(key, defaults)}")
        return {key: defaults[key] for key in ("lr", "weight_decay") if key in defaults} | given

    @model_validator(mode="after")
    def _takes_a_step(self) -> Self:
        if self.name == "LBFGS" and (self._keys().get("max_iter", 1) != 1 or self._keys().get("line_search_fn")):
            raise key_error("max_iter", "an update has one gradient, so LBFGS takes one iteration and no line search.")
        try:
            instance = self.build([torch.ones(2, 2), torch.ones(2)], self.lr)
            self.step_with(instance, [torch.ones(4), torch.ones(2)], self.lr)
        except Exception as error:
            raise key_error("name", f"torch's {self.name} does not work with these keys ({describe(error)}).") from None
        return self

    def build(self, params: list[Tensor], rate: float) -> torch.optim.Optimizer:
        if self.name == "Muon":  # it takes only matrices
            params = [values.view(len(values) if values.dim() > 1 else 1, -1) for values in params]
        keys = {"max_iter": 1} if self.name == "LBFGS" else {}
        return TORCH_OPTIMIZERS[self.name](params, **keys | self._keys() | {"lr": rate})

    def step_with(self, instance: torch.optim.Optimizer, grads: Sequence[Tensor], rate: float) -> None:
        (group,) = instance.param_groups
        group["lr"] = rate
        for values, grad in zip(group["params"], grads, strict=True):
            values.grad = grad.view_as(values).to_sparse() if self.name == "SparseAdam" else grad.view_as(values)
        instance.step(lambda: 0.0)

    def _keys(self) -> dict[str, Any]:
        known = _defaults(self.name)
        return {key: tuple(value) if isinstance(value, list) else value for key, value in self if key in known}


def _defaults(name: str) -> dict[str, Any]:
    parameters = inspect.signature(TORCH_OPTIMIZERS[name]).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "params"}


def _choose(value: Any) -> Any:
    """The lab's own form, unless it lacks a key that torch's has."""
    block = {"name": value} if isinstance(value, str) else value
    if not isinstance(block, dict):
        return block
    try:
        name = match_name(block.get("name", "Adam"), _OURS | TORCH_OPTIMIZERS)
    except ValueError as error:
        raise key_error("name", str(error)) from None
    beyond = block.keys() - _OURS[name].model_fields if name in _OURS else ()
    ours = name in _OURS and not (name in TORCH_OPTIMIZERS and _defaults(name).keys() & beyond)
    return (_OURS[name] if ours else TorchOptimizer).model_validate(block | {"name": name})


_AS_WRITTEN = one_of(*OPTIMIZERS)[0].json_schema_input_type | TorchOptimizer
_CHOICE = BeforeValidator(_choose, json_schema_input_type=_AS_WRITTEN)
OptimizerSpec = Annotated[Optimizer, _CHOICE, SerializeAsAny()]
"""The type of an option that is written as `optim_spec` is."""
