"""Shuffled passes over a rollout."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from lab.ops.streams import Streams, to_device


def passes(steps: int, count: int, size: int, length: int, random: Streams) -> Iterator[Tensor]:
    """The steps `[minibatches, S, B]` of some passes, with as many minibatches at a time as are alike.

    They count through all sessions. Runs of `length` steps stay whole.
    """
    sessions = len(random)
    starts = np.stack([random.permutation(steps // length) for _ in range(count)]) * length
    order = (starts + np.arange(sessions)[:, None] * steps)[..., None] + np.arange(length)
    order, size = order.reshape(count, sessions, -1), min(steps, max(1, size // length) * length)
    full = order[..., : steps // size * size].reshape(count, sessions, -1, size).swapaxes(1, 2)
    rests = order[:, None, :, steps // size * size :]
    parts = chain(*zip(full, rests, strict=True)) if rests.size else [full.reshape(-1, sessions, size)]
    return (to_device(np.ascontiguousarray(part), random.device) for part in parts)


def taken(values: Tensor, steps: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, steps.flatten()).unflatten(0, steps.shape)
