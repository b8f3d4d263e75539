"""Holds a program against its code: by one eager call, and by recording the code again."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lab.compile.recording import DispatchMode, Recording, found_in, mapped
from lab.compile.views import Buffer, View


class Stale(Exception):
    """A program has been running that its code no longer stands for. Nothing since the last check can be trusted."""


class Undo(DispatchMode):
    """Keeps the earlier values of each tensor that was there before, and is written to inside."""

    stored = ""

    def __init__(self) -> None:
        super().__init__()
        self.made: WeakSet[torch.UntypedStorage] = WeakSet()
        self.written: list[Tensor] = []
        self.earlier: dict[Any, Tensor] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, operation._schema
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        for one in schema.arguments:  # batch norm changes its running statistics without saying so
            if (one.alias_info and one.alias_info.is_write) or one.name.startswith("running_"):
                for values in found_in(given.get(one.name), Tensor):
                    self._keep(values)
        sources = [values.untyped_storage() for values in found_in(given, Tensor)]
        result = operation(*args, **kwargs)
        for storage in (values.untyped_storage() for values in found_in(result, Tensor)):
            if operation is torch.ops.aten.lift_fresh.default or not any(storage is source for source in sources):
                self.made.add(storage)
        return result

    def _keep(self, values: Tensor) -> None:
        place = id(storage := values.untyped_storage()), values.storage_offset(), values.shape, values.stride()
        if storage not in self.made and place not in self.earlier:
            self.written.append(values.detach())
            self.earlier[place] = values.detach().clone()

    @torch.no_grad()
    def put_back(self, values: list[Tensor] | None = None) -> None:
        """The earlier values, or these."""
        for place, kept in reversed(list(zip(self.written, values or self.earlier.values(), strict=True))):
            place.copy_(kept)


def agree(native: Tensor, eager: Tensor) -> bool:
    """It looks for gross faults. Adam's first step makes a whole step of each gradient that is only rounding."""
    sound = (eager := eager.double().cpu()).isfinite()
    error, size = (native.double().cpu() - eager)[sound].abs(), eager[sound].abs()
    return bool(error.sum() <= 0.05 * size.sum() + 1e-4 * size.numel())


class Outline:
    """What a recording did, in a form that needs no tolerance to compare."""

    def __init__(self, recording: Recording) -> None:
        numbers: dict[Buffer, int] = {}

        def plain(view: View) -> Any:
            return numbers.setdefault(view.buffer, len(numbers)), *view[1:]

        self.calls = [mapped(call, View, plain) for call in (*map(tuple, recording.calls), recording.outputs)]
        self.found = [buffer.home for buffer in numbers if buffer.home is not None]
        """The memory of the tensors that it did not make: state, or constants."""

    def matches(self, other: "Outline") -> bool:
        same = self.calls == other.calls or repr(self.calls) == repr(other.calls)  # NaN is equal only as text
        return same and len(self.found) == len(other.found) and all(map(_hold_the_same, self.found, other.found))

    def reads_the_host(self, again: "Outline") -> bool:
        """Whether both read one tensor on the CPU, which is then no constant of the call."""
        pairs = zip(self.found, again.found, strict=True)
        return any(ours.device.type == "cpu" and ours.data_ptr() == theirs.data_ptr() != 0 for ours, theirs in pairs)

    def verify(self, record: Callable[[], Recording], name: str) -> None:
        try:
            now = Outline(record())
        except Exception as reason:
            raise Stale(f"{name} has come to do what cannot be compiled: {reason}") from None
        if not self.matches(now):
            pairs = zip(self.calls, now.calls, strict=False)
            first = next((ours[0] for ours, theirs in pairs if repr(ours) != repr(theirs)), "a constant")
            raise Stale(
                f"{name} no longer does what was compiled, from {first} on, so it reads a value that has changed"
            )


def _hold_the_same(ours: torch.UntypedStorage, theirs: torch.UntypedStorage) -> bool:
    def as_bytes(storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    return ours.data_ptr() == theirs.data_ptr() or torch.equal(as_bytes(ours), as_bytes(theirs))
