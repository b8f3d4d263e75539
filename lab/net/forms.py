"""Forms of torch's layers that vmap can batch and the kernels can run, wherever in a module they are called."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, redispatch_function

from lab.compile.recording import found_in, mapped
from lab.net.renorm import batch_moments

_Sizes = Sequence[int] | int
_NOTHING = nullcontext()


class Forms(TorchFunctionMode):
    """With the `level` of a vmap over `rows`, or with neither. A form may return NotImplemented, for torch's own."""

    stored = ""

    def __init__(self, seen: set[str], level: int = 0, rows: int = 1, draws: Any = None) -> None:
        super().__init__()
        self.seen, self.level, self.rows, self.draws = seen, level, rows, draws
        self.aliases: dict[int, Tensor] = {}  # what stands for each parameter, by its id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.aliases and function is not Tensor.data_ptr and found_in((args, kwargs), nn.Parameter):
            self.seen.add("alias")
            args, kwargs = mapped((args, kwargs), nn.Parameter, lambda x: self.aliases.get(id(x), x))
        if not self.level and _top_saved_tensors_default_hooks(True):  # backward may run this again, without forms
            self.seen.add("checkpoint")
            return function(*args, **(kwargs or {}))
        form, kwargs = _FORMS.get(function) or (self.level and _BATCHED_FORMS.get(function)), kwargs or {}
        if function is F.multi_head_attention_forward:  # so that the layers inside it are seen too
            with self:
                return redispatch_function(function, types, args, kwargs)
        if not (form or self.draws):
            return function(*args, **kwargs)
        with self.draws if self.draws and _may_draw(getattr(function, "__name__", "")) else _NOTHING:
            if form and (result := form(self, *args, **kwargs)) is not NotImplemented:
                self.seen.add("form")
                return result
            return function(*args, **kwargs)

    def show_rows(self, x: Any) -> Any:
        return x if x is None else _remove_batch_dim(x, self.level, self.rows, 0)

    def hide_rows(self, x: Any) -> Any:
        return x if x is None else _add_batch_dim(x, 0, self.level)


@cache
def _may_draw(name: str) -> bool:
    """Watching a call for draws makes it several times slower, so those that torch says have none are spared."""
    if (packet := getattr(torch.ops.aten, name, None)) is None or name.startswith("__"):
        return not name.startswith("__")
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, one).tags for one in packet.overloads())


def _linear(forms: Forms, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not forms.level or weight.dim() != 2:
        return F.linear(input, weight, bias)
    x, weight = forms.show_rows(input), forms.show_rows(weight).mT
    rows = x if x.dim() == 3 else x.reshape(forms.rows, -1, x.shape[-1])
    bias = x.new_zeros(1, 1, 1) if bias is None else forms.show_rows(bias).unsqueeze(1)
    # After a convolution the batch lies last, and its gradient should too.
    y = bias.mT.baddbmm(weight.mT, rows.mT).mT if rows.stride(1) == 1 < rows.stride(2) else bias.baddbmm(rows, weight)
    return forms.hide_rows(y if x.dim() == 3 else y.view(*x.shape[:-1], y.shape[-1]))


def _layer_norm(_: Forms, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    if len(shape) == 1:
        return _scaled(torch.layer_norm(x, shape, eps=eps), weight, bias)
    return _scaled(torch.layer_norm(x.flatten(-len(shape)), [math.prod(shape)], eps=eps).view_as(x), weight, bias)


def _group_norm(_: Forms, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    normal = F.layer_norm(parts := x.reshape(len(x), groups, -1), parts.shape[2:], eps=eps).view(x.shape)
    return _scaled(normal, weight, bias, x.dim() - 2)


def _batch_norm(_: Forms, x: Tensor, *running: Any, weight: Any, bias: Any, training: bool, **rates: float) -> Tensor:
    count, later_axes = x.numel() // x.shape[1], x.dim() - 2
    if running[0] is None or (training and count > 1):  # one sample has no variance
        centred, drift, mean, var = batch_moments(x, [0, *range(2, x.dim())])
        for kept, seen in zip(running, (mean, var.detach() * (count / max(1, count - 1))), strict=True):
            if kept is not None:
                kept += (seen - kept) * rates["momentum"]
        scale = _scaled((var + rates["eps"]).rsqrt(), weight, None)
        return _scaled(centred, scale, _scaled(-drift, scale, bias), later_axes)
    centred = x - (running[0].view(-1, *[1] * later_axes) if later_axes else running[0])
    return _scaled(centred, _scaled((running[1] + rates["eps"]).rsqrt(), weight, None), bias, later_axes)


def _scaled(x: Tensor, weight: Any, bias: Any, later_axes: int = 0) -> Tensor:
    if later_axes:
        weight, bias = (one if one is None else one[..., *[None] * later_axes] for one in (weight, bias))
    return x if weight is None else x * weight if bias is None else torch.addcmul(bias, x, weight)


def _embedding(_: Forms, index: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Any:
    if options["max_norm"] or options["scale_grad_by_freq"]:
        return NotImplemented
    found = weight.gather(0, index.long().reshape(-1, 1).expand(-1, weight.shape[1])).view(*index.shape, -1)
    return found if padding_idx is None else found.where(index[..., None] != padding_idx % len(weight), found.detach())


def _attention(
    _: Forms, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        asking, asked = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        attn_mask = asking[:, None] >= asked
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    shift = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
    blind = (shift == -math.inf).all(-1, keepdim=True)  # torch gives these zeros
    return F.dropout((scores + shift.masked_fill(blind, 0)).softmax(-1) * ~blind, dropout_p) @ value


def cell_step(kind: str, projected: Tensor, hidden: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """From the input's and the last output's shares of the gates: the output, and `kept` (an LSTM's cell state)."""
    if kind == "LSTM":
        admit, keep, candidate, emit = (projected + hidden).chunk(4, -1)
        kept = keep.sigmoid() * kept + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * kept.tanh(), kept
    if kind == "GRU":
        (gates, candidate), (more, last) = (x.split(2 * kept.shape[-1], -1) for x in (projected, hidden))
        reset, keep = (gates + more).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(candidate, reset, last).tanh()
        kept = torch.addcmul(candidate, keep, kept - candidate)
    else:
        kept = (projected + hidden).relu() if kind == "RNN_RELU" else (projected + hidden).tanh()
    return kept, kept


def _cell(kind: str, forms: Forms, x: Tensor, state: Any, *tensors: Any) -> Any:
    output, kept = state if kind == "LSTM" else (state, state)
    result = cell_step(kind, _linear(forms, x, *tensors[::2]), _linear(forms, output, *tensors[1::2]), kept)
    return result if kind == "LSTM" else result[0]


def _recurrent(kind: str, forms: Forms, x: Tensor, start: Any, tensors: Any, *options: Any) -> Any:
    if not isinstance(options[0], bool):  # a packed sequence
        return NotImplemented
    biased, levels, dropout, training, both_ways, batch_first = options
    starts, ends = list(zip(*(start if kind == "LSTM" else (start, start)), strict=True)), list[Sequence[Tensor]]()
    x, each = x.transpose(0, 1) if batch_first else x, len(tensors) // len(starts)
    for level in range(levels):
        readings = []
        for order in (1, -1)[: 1 + both_ways]:
            own, (output, kept), outputs = tensors[len(ends) * each :][:each], starts[len(ends)], []
            for projected in _linear(forms, x, own[0], own[2] if biased else None).unbind()[::order]:
                output, kept = cell_step(
                    kind, projected, _linear(forms, output, own[1], own[3] if biased else None), kept
                )
                outputs.append(output := _linear(forms, output, own[-1]) if each % 2 else output)  # for proj_size
            readings.append(torch.stack(outputs[::order]))
            ends.append((output, kept)[: 1 + (kind == "LSTM")])
        x = F.dropout(torch.cat(readings, -1) if both_ways else readings[0], dropout, training and level < levels - 1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def is_large(image: Sequence[int]) -> bool:
    """Whether copying the patches of `[channels, *sides]` costs more than a call of oneDNN for each row."""
    return min(image[0], 4) * math.prod(image[1:]) > 2**12


def _convolution(
    forms: Forms, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: _Sizes = 1,
    padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
) -> Any:  # fmt: skip
    if input.dim() != weight.dim():
        return NotImplemented
    if is_large(input.shape[1:]):
        raise NotImplementedError("it has a convolution on large images, which is faster that way")
    patches = _patches(forms.show_rows(input), weight.shape[2:], stride, padding, dilation)
    left = forms.show_rows(weight).reshape(forms.rows * groups, len(weight) // groups, -1)
    right = patches.view(len(left), left.shape[2], -1)
    y = left.bmm(right) if bias is None else forms.show_rows(bias).reshape(len(left), -1, 1).baddbmm(left, right)
    return forms.hide_rows(y.view(forms.rows, -1, *patches.shape[3:]).movedim(-1, 1))


def _max_pool(sides: int, forms: Forms, x: Tensor, kernel_size: _Sizes, stride: Any = None, **options: Any) -> Any:
    if options["ceil_mode"] or options["return_indices"] or x.dim() != 2 + sides:
        return NotImplemented
    window = kernel_size, stride or kernel_size, options["padding"], options["dilation"]
    patches = _patches(forms.show_rows(x), *window, fill=-math.inf)
    best = top = patches.detach().amax(2)
    for values in reversed(patches.unbind(2)):  # the first of equals gets the gradient
        best = values.where(values == top, best)
    return forms.hide_rows(best.movedim(-1, 1))


def _mean_pool(
    sides: int, forms: Forms, input: Tensor, kernel_size: _Sizes, stride: Any = None, padding: _Sizes = 0, *more: Any,
    **named: Any,
) -> Any:  # fmt: skip
    if named or more != (False, True, None)[: len(more)] or input.dim() != 2 + sides:
        return NotImplemented
    patches = _patches(forms.show_rows(input), kernel_size, stride or kernel_size, padding, 1)
    return forms.hide_rows(patches.mean(2).movedim(-1, 1))


def _patches(
    x: Tensor, kernel: _Sizes, stride: _Sizes, padding: _Sizes | str, dilation: _Sizes, fill: float = 0
) -> Tensor:
    """From `[S, B, channels, *sides]` to `[S, channels, places in the kernel, *sides, B]`, so vectors run along B."""
    given = (kernel, stride, 0 if isinstance(padding, str) else padding, dilation)
    by_side, margins, spans = (([n] if isinstance(n, int) else list(n)) * 3 for n in given), [0, 0], []
    for side, size, step, margin, gap in zip(x.shape[3:], *by_side, strict=False):
        reach = gap * (size - 1)
        margins[2:2] = (reach // 2, reach - reach // 2) if padding == "same" else (margin, margin)
        spans.append([slice(gap * i, side + sum(margins[2:4]) - reach + gap * i, step) for i in range(size)])
    x = x.movedim(1, -1).contiguous()
    with temporarily_pop_interpreter_stack():
        return _Patches.apply(F.pad(x, margins, value=fill) if any(margins) else x, spans)


def _windows(x: Tensor, spans: list[list[slice]]) -> Iterator[Tensor]:
    """What each place in the kernel meets."""
    return (x[:, :, *place] for place in itertools.product(*spans))


class _Patches(torch.autograd.Function):
    """torch's own gradient would fill a whole image for each window."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spans: list[list[slice]]) -> Tensor:
        ctx.shape, ctx.spans = x.shape, spans
        return torch.stack(list(_windows(x, spans)), 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape)
        for window, part in zip(_windows(total, ctx.spans), grad.unbind(2), strict=True):
            window += part
        return total, None


def _view(_: Forms, x: Tensor, *shape: Any, **named: Any) -> Any:
    """The forms lay their results out in ways that the module's author could not expect."""
    return NotImplemented if named or isinstance(shape[0], torch.dtype) else x.reshape(*shape)


_KINDS = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
_FORMS: dict[Any, Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    torch._is_all_true: lambda *_: True,  # by which distributions check values; a row's NaNs must not stop the others
    F.embedding: _embedding,
    Tensor.register_hook: lambda forms, *_, **__: forms.seen.add("hook") or NotImplemented,
    F.scaled_dot_product_attention: _attention,
    **{getattr(torch, kind.lower()): partial(_recurrent, kind) for kind in _KINDS},
    **{getattr(torch, f"{kind.lower()}_cell"): partial(_cell, kind) for kind in _KINDS},
}
_BATCHED_FORMS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **{getattr(F, f"max_pool{sides}d"): partial(_max_pool, sides) for sides in (1, 2, 3)},
    **{getattr(F, f"avg_pool{sides}d"): partial(_mean_pool, sides) for sides in (1, 2, 3)},
    Tensor.view: _view,
    torch.empty: lambda forms, *args, **named: forms.hide_rows(forms.show_rows(torch.empty(*args, **named)).clone()),
}
"""Those that are taken under vmap alone."""
