"""Which specs can train as one batch, and the one spec that then stands for all their rows."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from lab.core.errors import SpecError
from lab.core.registry import Choice
from lab.core.row_values import RowNumber, fixed_part, merged
from lab.spec.load import with_values
from lab.spec.spec import Spec


def pack_key(spec: Spec) -> Hashable:
    """Equal for specs that differ only in their seed and in `PerRow` options."""
    learners = [
        choice and (choice.cls, fixed_part(choice.options), fixed_part(choice.added))
        for choice in (spec.algorithm, spec.memory)
    ]
    nets = [
        net and (net.cls, net.options.model_dump_json(), fixed_part(net.added)) for net in (spec.net, spec.critic_net)
    ]
    plain_gamma = spec.memory and not spec.memory.cls.gamma_by_row and spec.algorithm.get("gamma")
    meta = spec.meta.model_dump_json(exclude={"seed", "value_schedule"})
    return *learners, *nets, plain_gamma, fixed_part(spec.env), meta, spec.demos


def for_rows(rows: Sequence[Spec], made: list[RowNumber]) -> Spec:
    """Adds the numbers that have a value for each row to `made`."""

    def choice(part: str) -> Any:
        choices: list[Choice] = [getattr(spec, part) for spec in rows]
        if not (first := choices[0]):
            return None
        options = first.options if part.endswith("net") else merged([one.options for one in choices], made)
        return replace(
            first,
            options=replace(first, options=options).with_secrets(),
            added=merged([one.added for one in choices], made),
        )

    parts = {part: choice(part) for part in ("algorithm", "net", "critic_net", "memory")}
    return replace(rows[0], **parts, env=merged([spec.env for spec in rows], made))


def at_frame(spec: Spec, frame: int) -> Spec:
    """With the values that `meta.value_schedule` gives it by then."""
    changes = sorted((one for one in spec.meta.value_schedule if one.frame <= frame), key=lambda one: one.frame)
    values = {path: value for change in changes for path, value in change.values.items()}
    return with_values(spec, values | {"meta.value_schedule": []}) if values else spec


def check_value_schedule(spec: Spec) -> None:
    if spec.meta.value_schedule and spec.meta.distributed:
        raise SpecError("meta.value_schedule: workers of one model cannot change their values. Remove it.")
    for index, change in enumerate(spec.meta.value_schedule):
        where = f"meta.value_schedule[{index}]"
        changed = at_frame(replace(spec, source=where), change.frame)
        if pack_key(changed) != pack_key(spec) or any(path.startswith("meta") for path in change.values):
            raise SpecError(
                f"{where}: one of {', '.join(change.values)} changes a shape, the timing, or a user's plain option. "
                "Only keys that can differ within a pack, such as learning rates and gamma, can change in a run. "
                "One that is null has to be given a number from the start."
            )
