"""Writes a recording as plain C99: a nest of loops for each step that the kernels would run.

No text of the user's reaches it. Every name is made here, and everything else is a number.
"""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lab.compile.instructions import Instruction, Tape, Term, copying
from lab.compile.lowering import lowered
from lab.compile.placing import IN_PARTS
from lab.compile.program import needed
from lab.compile.recording import Call, Recording
from lab.compile.views import Buffer, View
from lab.core.errors import Untraceable

TYPES = {
    **{torch.float32: "float", torch.float64: "double", torch.int64: "long long", torch.int32: "int"},
    **{torch.int16: "short", torch.int8: "signed char"},
    **dict.fromkeys((torch.uint8, torch.bool), "unsigned char"),
}
_LIBRARY = ("sqrt", "exp", "log", "log1p", "tanh", "floor", "sin", "cos", "erf")
FORMULAS = {
    **{"copy": "a", "add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "abs": "a < 0 ? -a : a"},
    **{"min": "a < b || a != a ? a : b", "max": "a > b || a != a ? a : b", "where": "a != 0 ? b : c"},
    **{"lt": "a < b", "le": "a <= b", "eq": "a == b", "ne": "a != b", "add_product": "a + b * c"},
    **{name: f"{name}#(a)" for name in _LIBRARY},
    **{"pow": "pow#(a, b)", "fmod": "fmod#(a, b)", "round": "nearbyint#(a)", "lerp": "a + c * (b - a)"},
    **{"sigmoid": "1 / (1 + exp#(-a))", "normal_cdf": "erfc#(-a / sqrt#(2)) / 2"},
}
"""# stands for the f of a function on floats."""
WHOLE_FORMULAS = {
    **{"min": "a < b ? a : b", "max": "a > b ? a : b", "div": "b ? a / b : 0", "fmod": "b ? a % b : 0"},
    "floor_div": "b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0",
    "remainder": "b ? (a % b + b) % b : 0",
}


class CSource:
    """`declarations` go before a function, and `body` inside it. Its inputs and outputs lie in arrays of `place`."""

    def __init__(self, recording: Recording) -> None:
        self.outputs = [View.fresh(view.shape, view.dtype) for view in recording.outputs]
        items = [item for call in recording.calls for item in _lowered(call)]
        items += [copying(*pair) for pair in zip(self.outputs, recording.outputs, strict=True)]
        steps = needed(items, {view.buffer for view in self.outputs})
        if odd := sorted({item.operation.overloadpacket.__name__ for item in steps if isinstance(item, Call)}):
            raise Untraceable(f"there is no C form for {', '.join(odd)}")
        self.steps = [step for step in steps if isinstance(step, Instruction)]
        self.places: dict[Buffer, tuple[str, int]] = {}
        """The array of each, and where in that it starts."""
        self.declarations, self.constant_bytes, self.working_bytes = list[str](), 0, 0
        self._lay_out(recording.inputs)
        self.body = [line for step in self.steps for line in self._step(step)]
        self.multiplications = sum(
            math.prod(s.operands[0].shape + s.core) for s in self.steps if s.kind in ("product", "dots")
        )

    def place(self, view: View, *terms: tuple[str, int]) -> str:
        """An element, by loop counters and their strides."""
        name, start = self.places[view.buffer]
        if start < 0:
            return name
        parts = [counter if stride == 1 else f"{stride} * {counter}" for counter, stride in terms if stride]
        return f"{name}[{' + '.join([*[str(start + view.offset)] * bool(start + view.offset or not parts), *parts])}]"

    def _lay_out(self, inputs: Sequence[View]) -> None:
        """A working array is used again once the last step that reads it is over."""
        uses = [inputs, *(step.operands for step in self.steps), self.outputs]
        last = {view.buffer: at for at, views in enumerate(uses) for view in views}
        written, sizes = {step.operands[0].buffer for step in self.steps}, dict[str, int]()
        if len({(view.buffer, view.dtype) for views in uses for view in views}) > len(last):
            raise Untraceable("it reads a tensor as another type")
        taken: list[tuple[str, int, int, int]] = []  # the array, the start, the end, and its last use
        for at, view in (
            (at, view) for at, views in enumerate(uses) for view in views if view.buffer not in self.places
        ):
            kind, count = TYPES[view.dtype], max(1, view.buffer.nbytes // view.dtype.itemsize)
            if view.buffer.home is not None:
                self._declare(view, kind, view.buffer in written)
                continue
            taken, start = sorted(one for one in taken if one[3] >= at), 0
            for _, begins, ends, _ in (one for one in taken if one[0] == kind):
                start = start if start + count <= begins else max(start, ends)
            taken.append((kind, start, start + count, last[view.buffer]))
            self.places[view.buffer], sizes[kind] = (
                (f"work_{kind.replace(' ', '_')}", start),
                max(sizes.get(kind, 0), start + count),
            )
        self.declarations += [f"static {kind} work_{kind.replace(' ', '_')}[{size}];" for kind, size in sizes.items()]
        widths = {kind: dtype.itemsize for dtype, kind in TYPES.items()}
        self.working_bytes += sum(widths[kind] * size for kind, size in sizes.items())

    def _declare(self, view: View, kind: str, changes: bool) -> None:
        if changes:
            raise Untraceable("a module changes its own tensors as it acts")
        assert view.buffer.home is not None
        texts = [_literal(x, view.dtype) for x in torch.empty(0, dtype=view.dtype).set_(view.buffer.home).tolist()]
        if len(texts) == 1:
            self.places[view.buffer] = f"({texts[0]})", -1
            return
        self.places[view.buffer] = name, _ = f"constant_{len(self.declarations)}", 0
        rows = textwrap.fill(", ".join(texts), 118, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        self.declarations.append(f"static const {kind} {name}[{len(texts)}] = {{\n{rows}\n}};")
        self.constant_bytes += view.buffer.nbytes

    def _step(self, step: Instruction) -> Iterator[str]:
        out, kind = step.operands[0], TYPES[step.dtype]
        axes = [axis for axis, size in enumerate(out.shape) if size != 1]

        def at(index: int, *core: str) -> str:
            view, strides = step.operands[index], step.core_strides[index] if index < len(step.core_strides) else ()
            own = [(counter, stride) for counter, (_, stride) in zip(core, strides, strict=False)]
            return self.place(view, *((f"i{axis}", view.strides[axis]) for axis in axes), *own)

        def stored(value: str) -> str:
            return f"({value}) != 0" if out.dtype is torch.bool else f"({TYPES[out.dtype]})({value})"

        length = step.core[0] if step.core else 0
        each, formula = f"for (long k = 0; k < {length}; k++)", _formula(step)
        if step.kind == "map":
            values = ", ".join(
                f"{name} = ({kind}){at(index)}" for index, name in enumerate("abc"[: len(step.operands) - 1], 1)
            )
            inner = f"const {kind} {values}; {at(0)} = {stored(formula)};"
        elif step.kind in ("product", "dots"):
            rows, columns, depth = step.core
            inner = (
                f"for (long m = 0; m < {rows}; m++) for (long n = 0; n < {columns}; n++) {{ float sum = 0; "
                f"for (long k = 0; k < {depth}; k++) sum += {at(1, 'm', 'k')} * {at(2, 'k', 'n')}; "
                f"{at(0, 'm', 'n')} = sum + {at(3, 'm', 'n')}; }}"
            )
        elif step.kind in ("fold", "squares", "scan"):
            first, formula = (
                "0" if step.function == "add" else at(1),
                "a + b * b" if step.kind == "squares" else formula,
            )
            kept = f" {at(0, 'k')} = {stored('a')};"
            inner = f"{kind} a = ({kind}){first}; {each} {{ const {kind} b = ({kind}){at(1, 'k')}; a = {formula};"
            inner += f"{kept} }}" if step.kind == "scan" else f" }} {at(0)} = {stored('a')};"
        elif step.kind == "place":
            better = f"{at(1, 'k')} {'>' if step.function == 'max' else '<'} {at(1, 'best')}"
            inner = f"long best = 0; {each} if ({better}) best = k; {at(0)} = best;"
        elif step.kind == "rank":
            other, own = at(1, "j"), at(1, "k")
            ahead = f"{other} {'>' if step.function == 'max' else '<'} {own} || (j < k && {other} == {own})"
            inner = f"{each} {{ long before = 0; for (long j = 0; j < {length}; j++) before += {ahead}; "
            inner += f"if (before < {step.core[1]}) {at(0, 'before')} = k; }}"
        else:  # an index that is out of range, as after a wild observation, must not reach other memory
            inner = f"long long k = {at(2)}; k += k < 0 ? {step.core[1]} : 0; "
            inner += f"k = k < 0 ? 0 : k < {length} ? k : {length - 1}; "
            inner += f"{at(0, 'k')} {'+=' if step.function == 'add' else '='} {at(1, 'k')};"
        loops = "".join(f"for (long i{axis} = 0; i{axis} < {out.shape[axis]}; i{axis}++) " for axis in axes)
        yield f"  {loops}{{"
        yield f"    {inner}"
        yield "  }"


def _lowered(call: Call) -> Sequence[Instruction | Call]:
    """A convolution on large images is left to torch in training. Here it is a product for each place in its kernel."""
    if call.operation is torch.ops.aten._to_copy.default and (out := call.results[0]) and out.dtype in TYPES:
        return [copying(out, call.arguments[0])]  # the kernels lack some of these types
    if call.operation is not torch.ops.aten.convolution.default or call.arguments[6]:
        return lowered(call)
    x, weight, bias, strides, padding, dilation, _, _, groups = call.arguments
    (out,), tape = call.results, Tape(torch.float32)
    assert out
    if any(padding):
        padded = View.fresh((*x.shape[:2], *(n + 2 * p for n, p in zip(x.shape[2:], padding, strict=True))), x.dtype)
        IN_PARTS["constant_pad_nd"](tape, padded, Term(tape, x), [p for p in reversed(padding) for _ in range(2)])
        x = padded
    if groups > 1 or len(x.shape) != 4:
        return [call]
    tape.map("copy", Term(tape, bias.unsqueeze(-1).unsqueeze(-1)) if bias else 0, out=out)
    for down, across in itertools.product(*map(range, weight.shape[2:])):
        window = x.narrow(2, down * dilation[0], out.shape[2], strides[0]).narrow(
            3, across * dilation[1], out.shape[3], strides[1]
        )
        rows, part = out.permute((0, 2, 1, 3)), weight.select(3, across).select(2, down)
        tape.product(rows, part.expand((*rows.shape[:2], *part.shape)), window.permute((0, 2, 1, 3)), Term(tape, rows))
    return tape.steps


def _formula(step: Instruction) -> str:
    known = FORMULAS | (WHOLE_FORMULAS if step.dtype is torch.int64 else {})
    if step.function not in known:
        raise Untraceable(f"there is no C form for {step.function}")
    return known[step.function].replace("#", "f" * (step.dtype is torch.float32))


def _literal(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(max(int(value), 1 - 2**63))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return repr(value) if dtype is torch.float64 else f"{np.float32(value)!s}f"
