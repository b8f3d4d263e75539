"""Passes that save trips through memory. None changes a bit of any result: lowering has fixed the order of each sum."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch

from lab.compile.operands import Operand, RowStep, translation
from lab.compile.views import Buffer

Use = tuple[int, int]
"""The number of a step, and of one of its operands. Operand 0 is written."""
SHORT, TINY, RAGGED = 16, 64, 256
"""In entries: too short an axis for vectors, too small an operand to matter, and a line whose last vector matters."""
AFTER_PRODUCTS = ("max", "gate", "tanh_slope")
"""What a product can do to its result while that is in registers: ReLU, its gradient, and the gradient of tanh."""


def rewritten(steps: list[RowStep], private: Mapping[Buffer, int]) -> list[RowStep]:
    """`private` has the size of each buffer that only these steps use."""
    rewriter = _Rewriter(steps, private)
    for rewrite in (rewriter.put_long_axis_last, rewriter.drop_copy, rewriter.finish_product):
        for index, step in enumerate(steps):
            if index not in rewriter.dropped:
                rewrite(index, step)
    return [step for index, step in enumerate(steps) if index not in rewriter.dropped]


class _Rewriter:
    def __init__(self, steps: list[RowStep], private: Mapping[Buffer, int]) -> None:
        self.steps, self.private, self.dropped = steps, private, set[int]()
        self.uses: dict[Buffer, list[Use]] = defaultdict(list)  # in order
        for index, step in enumerate(steps):
            for place, operand in enumerate(step.operands):
                self.uses[operand.buffer].append((index, place))

    def put_long_axis_last(self, index: int, step: RowStep) -> None:
        """A batch of a few logits or actions is stored as a few long lines. So is one of ragged lines."""
        out = step.operands[0]
        if not any(out.strides) or out.buffer not in self.private or (uses := self.uses[out.buffer])[0] != (index, 0):
            return
        width, axes = out.dtype.itemsize, sorted(axis for axis in zip(out.strides, out.shape, strict=True) if axis[0])
        if axes[0][1] < SHORT or axes[0][0] > width:
            stride, widest = next((stride for stride, _ in axes if stride > width), 0), SHORT - 1
        else:
            stride, widest = next((stride for stride, size in axes if size % SHORT == 0), 0), RAGGED
        if not width < stride <= widest * width or max(out.shape) < SHORT or self.private[out.buffer] % stride:
            return
        # One flat loop is better still, where a map has it with an input, or with a result that cannot be turned.
        for other in (self.steps[number] for number, _ in uses if self.steps[number].kind == "map"):
            tied = (
                other.operands[1:] if other is step else other.operands[: other.operands[0].buffer not in self.private]
            )
            if any(one.strides == other.operands[0].strides for one in tied) and _is_flat(other):
                return
        shape = (self.private[out.buffer] // stride, stride // width)
        old, new = (
            Operand(out.buffer, out.dtype, 0, shape, own) for own in ((stride, width), (width, shape[0] * width))
        )
        self._replace(self._translated(uses, translation(old, new)))

    def drop_copy(self, index: int, step: RowStep) -> None:
        if step.kind == "map" and step.function == "copy" and step.operands[0].dtype is step.operands[1].dtype:
            to, source = step.operands
            if to == source or self._read_the_source(index, to, source) or self._write_the_copy(index, to, source):
                self._drop(index)

    def _read_the_source(self, index: int, to: Operand, source: Operand) -> bool:
        """If those that read the copy can read its source instead."""
        if to.buffer not in self.private or to.buffer is source.buffer:
            return False
        first, *reads = self.uses[to.buffer]
        if first != (index, 0) or not all(place for _, place in reads):
            return False
        stride = _stride_along(to, source)
        if stride != to.dtype.itemsize and (stride or any(self.steps[number].kind != "map" for number, _ in reads)):
            return False
        if (moved := self._translated(reads, translation(to, source))) is None:
            return False
        last = reads[-1][0] if reads else index
        for number, place in self.uses[source.buffer]:
            if not place and index < number <= last and (out := self.steps[number].operands[0]).meets(source):
                in_place = all(new == out for use, new in moved.items() if use[0] == last)
                if not (number == last and in_place and self.steps[last].kind == "map"):
                    return False
        return self._replace(moved)

    def _write_the_copy(self, index: int, to: Operand, source: Operand) -> bool:
        """If those that make the source can make it where the copy lies."""
        if source.buffer not in self.private or to.buffer is source.buffer:
            return False
        uses = [use for use in self.uses[source.buffer] if use[0] != index]
        writes = [number for number, place in uses if not place]
        # Another process may see state, as Hogwild's do, so it is never given values that are half made.
        if not writes or writes[-1] > index or (len(writes) > 1 and to.buffer.home is not None):
            return False
        maker = self.steps[writes[0]]
        if _stride_along(to, source) != to.dtype.itemsize and not (len(uses) == 1 and maker.kind == "product"):
            return False
        if (moved := self._translated(uses, translation(source, to))) is None:
            return False
        for number, place in self.uses[to.buffer]:
            clashes = writes[0] <= number < index or (index < number <= uses[-1][0] and not place)
            other = self.steps[number].operands[place]
            in_place = number == writes[0] and maker.kind == "map" and other == moved[number, 0]
            if clashes and not in_place and other.meets(to):
                return False
        return self._replace(moved)

    def finish_product(self, index: int, step: RowStep) -> None:
        """The product takes the place of the map that follows it."""
        if step.kind != "product" or step.function != "copy" or (made := step.operands[0]).buffer not in self.private:
            return
        later = [use for use in self.uses[made.buffer] if use[0] > index]
        if not later or (after := self.steps[at := later[0][0]]).kind != "map" or after.function not in AFTER_PRODUCTS:
            return
        out, given, *others = after.operands
        if (
            given.buffer is not made.buffer
            or after.count != step.count
            or any(one.dtype is not torch.float32 for one in after.operands)
            or (after.function != "tanh_slope" and any(others[-1].strides))
            or (out != given and later[-1][0] > at)
        ):
            return
        moved = [translation(given, one)(made) for one in (out, *others)]
        found, inputs = [one for one in moved if one], step.operands[1:]
        if len(found) < len(moved) or any(one.meets(found[0]) or one.meets(made) for one in (*inputs, *found[1:])):
            return
        if not any(index < number < at and not place for one in inputs for number, place in self.uses[one.buffer]):
            self._drop(index)
            self._drop(at)
            self.dropped.remove(at)
            step.function, step.operands, self.steps[at] = after.function, [found[0], *inputs, *found[1:]], step
            self._note(((at, place), one) for place, one in enumerate(step.operands))

    def _translated(self, uses: list[Use], translate: Callable[[Operand], Operand | None]) -> dict[Use, Operand] | None:
        moved = {}
        for number, place in uses:
            if (new := translate(self.steps[number].operands[place])) is None:
                return None
            moved[number, place] = new
        return moved

    def _replace(self, moved: dict[Use, Operand] | None) -> bool:
        for (number, place), new in (moved or {}).items():
            self.uses[self.steps[number].operands[place].buffer].remove((number, place))
            self.steps[number].operands[place] = new
        self._note((moved or {}).items())
        return True

    def _note(self, operands: Iterable[tuple[Use, Operand]]) -> None:
        for use, operand in operands:
            self.uses[operand.buffer].append(use)
            self.uses[operand.buffer].sort()

    def _drop(self, index: int) -> None:
        self.dropped.add(index)
        for place, operand in enumerate(self.steps[index].operands):
            self.uses[operand.buffer].remove((index, place))


def _stride_along(to: Operand, source: Operand) -> int:
    """The source's stride where the copy's is least. A copy that turns a matrix is there to be read quickly."""
    return to.dtype.itemsize if math.prod(to.shape) <= TINY else min(zip(to.strides, source.strides, strict=True))[1]


def _is_flat(step: RowStep) -> bool:
    """Whether a map is one loop, whatever its axes."""
    return all(one.strides == step.operands[0].strides or not any(one.strides) for one in step.operands)
