"""torch's operations, written in the kernels' steps. One with no formula or decomposition stays torch's."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from lab.compile.instructions import TYPES, Instruction, Tape, Term, require
from lab.compile.placing import IN_PARTS
from lab.compile.recording import Call, decomposed, found_in, mapped
from lab.compile.views import View

Axes = Sequence[int] | int | None


def lowered(call: Call, within: tuple[Any, ...] = ()) -> Sequence[Instruction | Call]:
    """By a formula, or else by torch's own account of it in simpler operations, if all of those can be native."""
    if (items := _by_formula(call)) == [call] and call.operation not in within and (parts := decomposed(call)):
        steps = [step for part in parts for step in lowered(part, (*within, call.operation))]
        return items if any(isinstance(step, Call) for step in steps) else steps
    return items


def _by_formula(call: Call) -> Sequence[Instruction | Call]:
    name = (
        call.operation.overloadpacket.__name__.removesuffix("_")
        if call.operation.namespace in ("aten", "lockstep")
        else ""
    )
    results = [view for view in call.results if view]
    if (results and not any(math.prod(view.shape) for view in results)) or "empty" in name.split("_"):
        return []
    keywords = {key: value for key, value in call.keywords.items() if key not in _ABOUT_THE_RESULT}
    views = found_in((call.arguments, keywords), View)
    hollow = name != "cat" and not all(math.prod(view.shape) for view in views)
    casts_first = name in ("sum", "mean") and call.keywords.get("dtype") not in (None, *TYPES[:2])
    if hollow or casts_first or any(view.dtype not in TYPES or view.negated for view in (*views, *results)):
        return [call]
    tape = Tape(_computed_in(views, results, (*call.arguments, *keywords.values())))
    arguments, keywords = mapped((call.arguments, keywords), View, lambda view: Term(tape, view))
    try:
        if name and not views and name not in FORMULAS:  # such as arange
            tape.map("copy", tape.constant(call.operation(*call.arguments, **call.keywords)), out=results[0])
        elif name in IN_PARTS:
            IN_PARTS[name](tape, results[0], *arguments, **keywords)
        else:
            values = FORMULAS[name](*arguments, **keywords)
            for out, value in zip(call.results, values if isinstance(values, tuple) else (values,), strict=True):
                if out:
                    tape.write(out, value)
    except (KeyError, TypeError, NotImplementedError):  # no rule, or none for these arguments
        return [call]
    return tape.steps


_ABOUT_THE_RESULT = ("out", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def _computed_in(views: Sequence[View], results: Sequence[View], arguments: Sequence[Any]) -> torch.dtype:
    kinds, with_axes = {view.dtype for view in (*views, *results)}, {view.dtype for view in views if view.shape}
    if torch.float64 in (*with_axes, *(view.dtype for view in results)) or (
        torch.float64 in kinds and torch.float32 not in with_axes
    ):
        return torch.float64
    if torch.float32 in kinds or kinds == {torch.bool}:
        return torch.float32
    return torch.float64 if any(isinstance(value, float) for value in arguments) else torch.int64


def _one(function: str) -> Callable[..., Term]:
    return lambda x, *others: (x if isinstance(x, Term) else others[0]).tape.map(function, x, *others)


def _flags(function: Callable[..., Term]) -> Callable[..., Term]:
    def formula(*terms: Term) -> Term:
        require(all(isinstance(term, Term) and term.view.dtype is torch.bool for term in terms))
        return function(*terms)

    return formula


def _add(a: Term, b: Term | float, alpha: float = 1) -> Term:
    return a + b if alpha == 1 else a.tape.map("add_product", a, b, alpha) if isinstance(a, Term) else a + b * alpha


def _clamp(x: Term, min: Term | float | None = None, max: Term | float | None = None) -> Term:
    x = x if min is None else x("max", min)
    return x if max is None else x("min", max)


def _power(x: Term, exponent: Term | float) -> Term:
    simple = {1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x, 0.5: lambda: x("sqrt"), -1: lambda: 1 / x}
    return simple[exponent]() if exponent in simple else _one("pow")(x, exponent)


def _remainder(x: Term, divisor: Term | float) -> Term:
    require(isinstance(x, Term))
    if x.tape.dtype is torch.int64:
        return x("remainder", divisor)
    rest = x("fmod", divisor)
    wrong_side = rest("lt", 0)("ne", x.tape.map("lt", divisor, 0)) * rest("ne", 0)
    return wrong_side("where", rest + divisor, rest)


def _floor_divide(x: Term, divisor: Term | float) -> Term:
    require(x.tape.dtype is torch.int64)
    return x("floor_div", divisor)


def _mean(x: Term, axes: Axes = None, keepdim: bool = False) -> Term:
    total = x.fold("add", axes)
    return total / (math.prod(x.shape) // math.prod(total.shape))


def _variance(x: Term, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> Term:
    squares = _power(x - _mean(x, axes), 2).fold("add", axes)
    return squares / max(0, math.prod(x.shape) // math.prod(squares.shape) - (1 if correction is None else correction))


def _norm(x: Term, order: float = 2, axes: Axes = None, keepdim: bool = False) -> Term:
    require(order == 2)
    length = x.shape[axes[0]] if isinstance(axes, Sequence) and len(axes) == 1 and x.shape else 0
    if length >= 256 and x.view.dtype is x.tape.dtype is torch.float32:
        return x.fold("add", axes, "squares")("sqrt")
    return (x * x).fold("add", axes)("sqrt")


def _place(function: str) -> Callable[..., Term]:
    def formula(x: Term, axis: int | None = None, keepdim: bool = False) -> Term:
        require(axis is not None and x.shape)
        return x.fold(function, axis, "place")

    return formula


def _extreme(function: str) -> Callable[..., Any]:
    def formula(x: Term, axis: int | None = None, keepdim: bool = False) -> Any:
        require(not isinstance(axis, Term))
        return x.fold(function, axis) if axis is None else (x.fold(function, axis), _place(function)(x, axis))

    return formula


def _first(x: Term, count: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Term, Term]:
    """Its time grows with the square of the length, so a long axis is better left to torch."""
    require(x.view.dtype is torch.float32 and x.shape and x.shape[axis] <= 256)
    shape = [count if other == axis % len(x.shape) else size for other, size in enumerate(x.shape)]
    values, places = (View.fresh(shape, dtype) for dtype in (torch.float32, torch.int64))
    x.tape.along("rank", "max" if largest else "min", axis, (places, x.view), [0, 1], count)
    x.tape.along("gather", "copy", axis, (values, x.view, places), [1])
    return Term(x.tape, values), Term(x.tape, places)


def _sort(x: Term, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Term, Term]:
    require(x.shape)
    return _first(x, x.shape[dim], dim, descending)


def _finite(x: Term, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Term:
    if not x.view.dtype.is_floating_point:
        return x
    most = torch.finfo(x.view.dtype).max
    x = x("ne", x)("where", nan or 0, x)
    x = x("eq", math.inf)("where", most if posinf is None else posinf, x)
    return x("eq", -math.inf)("where", -most if neginf is None else neginf, x)


def _softmax(x: Term, axis: int, _: bool) -> Term:
    weights = (x - x.fold("max", axis))("exp")
    return weights / weights.fold("add", axis)


def _softmax_slope(grad: Term, y: Term, axis: int, _: Any) -> Term:
    return (grad - (grad * y).fold("add", axis)) * y


def _log_softmax(x: Term, axis: int, _: bool) -> Term:
    shifted = x - x.fold("max", axis)
    return shifted - shifted("exp").fold("add", axis)("log")


def _huber(x: Term, target: Term, reduction: int = 1, delta: float = 1.0) -> Term:
    require(not reduction and delta)
    size = (x - target)("abs")
    inner = size("min", delta)
    return inner * size("add_product", inner, -0.5)


def _huber_slope(grad: Term, x: Term, target: Term, reduction: int, delta: float) -> Term:
    require(not reduction and delta)
    return grad * _clamp(x - target, -delta, delta)


def _squared_error(x: Term, target: Term, reduction: int = 1) -> Term:
    require(not reduction)
    return _power(x - target, 2)


def _squared_error_slope(grad: Term, x: Term, target: Term, reduction: int) -> Term:
    require(not reduction)
    return (x - target) * (grad * 2)


def _layer_norm(x: Term, shape: Sequence[int], weight: None, bias: None, eps: float) -> tuple[Term, ...]:
    require(weight is None and bias is None and len(shape) == 1)
    centred = x - (mean := _mean(x, -1))
    scale = 1 / (_mean(centred * centred, -1) + eps)("sqrt")
    return centred * scale, mean, scale


def _layer_norm_slope(grad: Term, x: Term, shape: Any, mean: Term, scale: Term, weight: None, *_: Any) -> Any:
    require(weight is None and _[0] is None and len(shape) == 1)
    centred, share = x - mean, scale * (-1 / shape[0])
    sums, moments = grad.fold("add", -1), (grad * centred).fold("add", -1)
    shift, tilt = sums * share, moments * share * scale * scale
    return shift("add_product", grad, scale)("add_product", centred, tilt), None, None


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return x("le", 0)("where", ((x * input_scale)("exp") - 1) * (alpha * scale), x * scale)


def _elu_slope(grad: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term) -> Term:
    below = x + alpha * scale if is_result else (x * input_scale)("exp") * (alpha * scale)
    return grad * x("le", 0)("where", below * input_scale, scale)


def _gelu(x: Term, approximate: str = "none") -> Term:
    require(approximate == "none")
    return x * x("normal_cdf")


def _gelu_slope(grad: Term, x: Term, approximate: str = "none") -> Term:
    require(approximate == "none")
    return grad * x("normal_cdf")("add_product", (x * x * -0.5)("exp"), x * (2 * math.pi) ** -0.5)


def _silu_slope(grad: Term, x: Term) -> Term:
    gate = x("sigmoid")
    return grad * gate * (1 + x * (1 - gate))


FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _one(name) for name in ("div", "abs", "sqrt", "exp", "log", "log1p", "tanh", "floor", "lerp")},
    **{name: _one(name) for name in ("sigmoid", "sin", "cos", "erf", "fmod", "lt", "le", "eq", "ne", "where")},
    **dict.fromkeys(("clone", "_to_copy"), lambda x: x),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"), lambda *arguments: arguments[-1]),
    **dict.fromkeys(("logical_and", "bitwise_and"), _flags(lambda a, b: a("min", b))),
    **dict.fromkeys(("logical_or", "bitwise_or"), _flags(lambda a, b: a("max", b))),
    **dict.fromkeys(("logical_not", "bitwise_not"), _flags(lambda a: a("eq", 0))),
    "copy": lambda _, source, non_blocking=False: source,
    "add": _add,
    "mul": lambda a, b: a * b,
    "sub": lambda a, b, alpha=1: a - b if alpha == 1 else _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x("sqrt"),
    "pow": _power,
    "hashed": lambda keys, count: keys.tape.constant(torch.arange(count).float())(
        "hash", *(Term(keys.tape, keys.view.narrow(1, column, 1)) for column in (0, 1))
    ),
    "expm1": lambda x: (x * 0.5)("tanh") * (x("exp") + 1),
    "flip": lambda x, axes: Term(
        x.tape, reduce(lambda view, a: view.narrow(a, x.shape[a] - 1, x.shape[a], -1), axes, x.view)
    ),
    "round": lambda x: x("round"),
    "ceil": lambda x: -(-x)("floor"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    **dict.fromkeys(("sgn", "sign"), lambda x: x.tape.map("lt", 0, x) - x("lt", 0)),
    "addcmul": lambda x, a, b, value=1: x("add_product", a, b * value),
    "addcdiv": lambda x, a, b, value=1: _add(x, a / b, value),
    "gt": lambda a, b: a.tape.map("lt", b, a),
    "ge": lambda a, b: a.tape.map("le", b, a),
    "isnan": lambda x: x("ne", x),
    "isinf": lambda x: x("abs")("eq", math.inf) if x.view.dtype.is_floating_point else 0,
    "nan_to_num": _finite,
    "minimum": _one("min"),
    "maximum": _one("max"),
    "clamp": _clamp,
    "clamp_min": _one("max"),
    "clamp_max": _one("min"),
    "masked_fill": lambda x, mask, value: mask("where", value, x),
    "relu": lambda x: x("max", 0),
    "threshold_backward": _one("gate"),
    "tanh_backward": _one("tanh_slope"),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "silu": lambda x: x * x("sigmoid"),
    "silu_backward": _silu_slope,
    "leaky_relu": lambda x, slope=0.01: x("le", 0)("where", x * slope, x),
    "leaky_relu_backward": lambda grad, x, slope, _: x("le", 0)("where", grad * slope, grad),
    "elu": _elu,
    "elu_backward": _elu_slope,
    "gelu": _gelu,
    "gelu_backward": _gelu_slope,
    "softplus": lambda x, beta=1, limit=20: (x * beta)("le", limit)("where", (x * beta)("exp")("log1p") / beta, x),
    "softplus_backward": lambda grad, x, beta, limit: (x * beta)("le", limit)(
        "where", grad * (x * beta)("sigmoid"), grad
    ),
    "sum": lambda x, axes=None, keepdim=False: x.fold("add", axes),
    "mean": _mean,
    "var": _variance,
    "var_mean": lambda x, axes=None, **options: (_variance(x, axes, **options), _mean(x, axes)),
    "linalg_vector_norm": _norm,
    "amax": lambda x, axes=None, keepdim=False: x.fold("max", axes),
    "amin": lambda x, axes=None, keepdim=False: x.fold("min", axes),
    "any": lambda x, axes=None, keepdim=False: x("ne", 0).fold("max", axes),
    "all": lambda x, axes=None, keepdim=False: x("ne", 0).fold("min", axes),
    "argmax": _place("max"),
    "argmin": _place("min"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "topk": _first,
    "sort": _sort,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_slope,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda grad, y, axis, _: grad - y("exp") * grad.fold("add", axis),
    "mse_loss": _squared_error,
    "mse_loss_backward": _squared_error_slope,
    "huber_loss": _huber,
    "huber_loss_backward": _huber_slope,
    "smooth_l1_loss": lambda x, target, reduction=1, beta=1.0: _huber(x, target, reduction, beta) / beta,
    "smooth_l1_loss_backward": lambda grad, x, y, reduction, beta: _huber_slope(grad, x, y, reduction, beta) / beta,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_slope,
}
"""By the name of the operation, whether it works in place or not: its result, from its arguments."""
