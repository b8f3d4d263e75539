"""Bodies written in the spec as a list of layers."""

from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from lab.core.errors import SpecError, describe
from lab.core.options import Options, match_name
from lab.core.registry import register
from lab.net.base import Activation, Inputs, Net
from lab.net.renorm import BatchRenorm1d

_RENORM = "LazyBatchRenorm1d"
_LAYERS = {name: cls for name, cls in vars(nn).items() if isinstance(cls, type) and issubclass(cls, nn.Module)}


def _layer(given: Any) -> Any:
    if isinstance(given, str):
        given = {given: None}
    if not isinstance(given, dict) or len(given) != 1:
        raise ValueError('should be one layer, such as {"LazyLinear": {"out_features": 64}} or "ReLU"')
    ((name, arguments),) = given.items()
    if isinstance(arguments, dict):  # 1e3 is a count to people, and a float to torch
        arguments = {
            key: int(x) if isinstance(x, float) and x.is_integer() and x > 1 else x for key, x in arguments.items()
        }
    return {match_name(name, [*_LAYERS, _RENORM]): {} if arguments is None else arguments}


class ArcOptions(Options):
    arc: Annotated[list[Annotated[dict[str, dict[str, Any]], BeforeValidator(_layer)]], Field(max_length=1024)]
    """The layers in order: each maps a `torch.nn` class, or LazyBatchRenorm1d, to its keyword arguments."""
    hid_layers_activation: Activation = "relu"
    """Sets the gain of `init_fn`, and nothing else."""


@register
class TorchArcNet(nn.Sequential, Net):
    """Any sequence of `torch.nn` layers. Lazy layers work out their input size."""

    Options, default_init = ArcOptions, True

    def __init__(self, options: ArcOptions, inputs: Inputs) -> None:
        super().__init__()
        x = torch.zeros(2, *inputs.shape)
        for index, layer in enumerate(options.arc):
            ((name, arguments),) = layer.items()
            try:
                module = BatchRenorm1d(x.shape[-1], **arguments) if name == _RENORM else _LAYERS[name](**arguments)
                output = module.eval()(x)
                if not isinstance(output, Tensor) or len(output) != 2:
                    raise TypeError("it must return one tensor with a row for each input row")
            except Exception as error:
                raise SpecError(
                    f"agent.net.arc[{index}]: {name} does not work on inputs of shape {tuple(x.shape[1:])} "
                    f"({describe(error)}). Check its arguments."
                ) from None
            self.append(module)
            x = output
