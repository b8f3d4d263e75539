"""What every algorithm is built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lab.core import options as base_options
from lab.core.options import per_row_keys
from lab.core.registry import Choice
from lab.core.row_values import RowNumber, plain
from lab.memory.rewards import RewardScale
from lab.net import options as net_options
from lab.net.factory import NetFactory
from lab.spaces.spaces import Spaces


@dataclass(frozen=True)
class Setup:
    seeds: Sequence[int]
    """One for each session."""
    envs: int
    """Of each session. One with several agents counts once for each."""
    spaces: Spaces
    max_frame: int
    device: torch.device
    nets: NetFactory
    memory: Choice[base_options.Options] | None
    reward_scale: RewardScale | None = None
    """With `env.normalize_reward`."""
    row_numbers: Sequence[RowNumber] = ()
    """All that are among its options."""
    shape_reward: Callable[[np.ndarray], np.ndarray] = np.asarray
    make_env: Any = None
    demos: str | None = None

    @property
    def sessions(self) -> int:
        return len(self.seeds)

    @property
    def frames_per_step(self) -> int:
        return self.envs // self.spaces.agents

    @property
    def net(self) -> Any:
        """The options under `agent.net`."""
        return self.nets.net and _PlainOptions(self.nets.net)


@dataclass(frozen=True)
class _PlainOptions:
    """The algorithm's keys and the body's, as the spec has them side by side."""

    choice: Choice[base_options.Options]

    def __getattr__(self, key: str) -> Any:
        value = getattr(self.choice.added if hasattr(self.choice.added, key) else self.choice.options, key)
        return plain(value) if key in _OUR_ROW_KEYS else value


_OUR_ROW_KEYS = {
    key
    for model in (net_options.NetOptions, net_options.CriticOptions, net_options.TargetOptions)
    for key in per_row_keys(model)
}
