"""Recurrent bodies, whose state can start again in the middle of a sequence."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor, nn

from lab.core.options import count_up_to, key_error, match_name
from lab.core.registry import register
from lab.net.base import Inputs, Net
from lab.net.conv import ConvRows, ImageEncoder
from lab.net.forms import cell_step
from lab.net.mlp import LayerOptions, Width, Widths, dense_layers
from lab.net.renorm import BatchRenorm1d

_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}


class RecurrentCell(nn.Module):
    """The equations of torch's GRU, LSTM and RNN cells. The output is the first `width` entries of the state."""

    transposed_weights = True

    def __init__(self, kind: str, size: int, width: int) -> None:
        super().__init__()
        self.kind, self.width = kind, width
        self.state_size = width * (2 if kind == "LSTM" else 1)
        gates, bound = _GATES[kind] * width, 1 / math.sqrt(width)
        self.weight_input, self.weight_hidden, self.bias_input, self.bias_hidden = (
            nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
            for shape in ((size, gates), (width, gates), (gates,), (gates,))
        )

    def scan(self, x: Tensor, state: Tensor, first: Tensor | None = None) -> Tensor:
        """The state after each step of `x` [..., N, T, D]. A step flagged in `first` [..., N, T] starts from zero."""
        outputs, cells, (output, kept) = [], [], (state[..., : self.width], state[..., -self.width :])
        shares = (x.flatten(0, -2) @ self.weight_input + self.bias_input).unflatten(0, x.shape[:-1])
        for step, projected in enumerate(shares.unbind(-2)):
            if first is not None:
                output = output.masked_fill(first[..., step, None], 0)
                kept = kept.masked_fill(first[..., step, None], 0) if self.kind == "LSTM" else output
            hidden = output @ self.weight_hidden + self.bias_hidden
            output, kept = cell_step(self.kind, projected, hidden, kept)
            outputs.append(output)
            cells.append(kept)
        states = torch.stack(outputs, -2)
        return torch.cat([states, torch.stack(cells, -2)], -1) if self.kind == "LSTM" else states


class RecurrentOptions(LayerOptions):
    cell_type: Annotated[Literal["GRU", "LSTM", "RNN"], BeforeValidator(lambda name: match_name(name, _GATES))] = "GRU"
    """The kind of cell."""
    conv_hid_layers: ConvRows = []
    """Convolutions on each step's images, as in ConvNet."""
    fc_hid_layers: Widths = [64]
    """The width of each linear layer before the cells."""
    batch_renorm: bool = False
    """Batch renormalisation between each of those layers and its activation."""
    rnn_hidden_size: Width = 64
    """The width of each cell."""
    rnn_num_layers: Annotated[int, *count_up_to(64)] = 1
    """The number of cells, one above another."""
    seq_len: Annotated[int, *count_up_to(1024)] | None = None
    """Read a window of this many observations. Null: carry the state through the episode."""
    bidirectional: bool = False
    """Read the window in both directions."""

    @model_validator(mode="after")
    def _cannot_read_the_future(self) -> Self:
        if self.bidirectional and self.seq_len is None:
            raise key_error("bidirectional", "needs a window to read. Set seq_len.")
        return self


class _Cells(nn.Module):
    def __init__(self, options: RecurrentOptions, size: int) -> None:
        super().__init__()
        self.directions = 2 if options.bidirectional else 1
        width = options.rnn_hidden_size
        sizes = [size] + [width * self.directions] * (options.rnn_num_layers - 1)
        for index, input_size in enumerate(size for size in sizes for _ in range(self.directions)):
            self.add_module(f"cell{index}", RecurrentCell(options.cell_type, input_size, width))

    @property
    def cells(self) -> list[RecurrentCell]:
        return [cell for cell in self._modules.values() if isinstance(cell, RecurrentCell)]


class Window(_Cells):
    """Reads [..., B, T, D] from a zero state, and gives the final output of each direction."""

    def forward(self, x: Tensor) -> Tensor:
        cells = self.cells
        for level in range(0, len(cells), self.directions):
            start, width = x.new_zeros(*x.shape[:-2], cells[level].state_size), cells[level].width
            readings = [cells[level].scan(x, start)[..., :width]]
            if self.directions == 2:
                readings.append(cells[level + 1].scan(x.flip(-2), start)[..., :width])
            x = torch.cat([readings[0], *(backwards.flip(-2) for backwards in readings[1:])], -1)
        return torch.cat([reading[..., -1, :] for reading in readings], -1)


class Recurrence(_Cells):
    """Carries state between calls. The rows of `x` are N sequences of equal length, one after another."""

    @property
    def recurrent_state_size(self) -> int:
        return sum(cell.state_size for cell in self.cells)

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """From the states [..., N, H] at which the sequences start, each row's output and the state after it."""
        cells, sequences = self.cells, (state.shape[-2], -1)
        x, first = x.unflatten(-2, sequences), first.unflatten(-1, sequences)
        states = []
        for cell, start in zip(cells, state.chunk(len(cells), -1), strict=True):
            states.append(cell.scan(x, start, first))
            x = states[-1][..., : cell.width]
        return x.flatten(-3, -2), torch.cat(states, -1).flatten(-3, -2)


@register
class RecurrentNet(nn.Sequential, Net):
    """An encoder for each step, then a GRU, LSTM or RNN: over a window of observations, or over the whole episode."""

    Options, default_init = RecurrentOptions, True
    recurrent = True
    """It has a layer with a `recurrent_state_size`, unless it reads a window. So a replay has to give sequences."""

    def __init__(self, options: RecurrentOptions, inputs: Inputs) -> None:
        encoder: list[nn.Module] = []
        size = math.prod(inputs.step_shape)
        if options.conv_hid_layers:
            images = ImageEncoder(inputs, options.conv_hid_layers, options.hid_layers_activation, batch_norm=False)
            encoder, size = [images], images.size
        elif len(inputs.step_shape) > 1:
            encoder = [nn.Flatten(-len(inputs.step_shape))]
        if inputs.steps and not options.seq_len:
            encoder, size = [*encoder, nn.Flatten()], size * inputs.steps
        cells = (Window if options.seq_len else Recurrence)(options, [size, *options.fc_hid_layers][-1])
        norm = BatchRenorm1d if options.batch_renorm else None
        super().__init__(*encoder, *dense_layers(size, options.fc_hid_layers, options, norm), cells)
