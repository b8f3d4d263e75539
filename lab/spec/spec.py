"""A validated spec."""

import copy
from dataclasses import dataclass, field
from typing import Any

from lab.core.registry import Choice
from lab.net.options import NetOptions, TrainingOptions
from lab.ops.streams import derive_seed
from lab.spec.env_options import EnvOptions
from lab.spec.meta_options import MetaOptions


@dataclass(frozen=True)
class Spec:
    name: str
    algorithm: Choice
    memory: Choice | None
    net: Choice[NetOptions] | None
    critic_net: Choice[TrainingOptions] | None
    env: EnvOptions
    meta: MetaOptions
    trackers: tuple[Choice, ...]
    search: Any
    """As written. Only `search` and `check` look inside, so a broken block does not stop `train`."""
    source: str
    """Where it came from, for messages."""
    implied_keys: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of keys that nobody wrote, but that hold another dialect's defaults."""
    study: Any = None
    """As written, likewise."""
    written: Any = field(default=None, compare=False, repr=False)
    """What it was resolved from."""
    net_was_named: bool = field(default=True, compare=False)
    demos: str | None = None

    def session_seed(self, session: int) -> int:
        return derive_seed(self.meta.seed, session)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON with every default filled in, which resolves to this spec again."""
        agent: dict[str, Any] = {
            "algorithm": _block(self.algorithm),
            "memory": _block(self.memory),
            "net": _block(self.net, "type"),
        }
        if self.critic_net:
            agent["critic_net"] = _block(self.critic_net, "type")
        if self.demos:
            agent["demos"] = self.demos
        meta = self.meta.model_dump(mode="json") | {"trackers": [_block(tracker) for tracker in self.trackers]}
        blocks = copy.deepcopy({key: block for key in ("search", "study") if (block := getattr(self, key))})
        return {"name": self.name, "agent": agent, "env": self.env.model_dump(mode="json"), "meta": meta, **blocks}

    @property
    def session_frames(self) -> int:
        """The frames that each session runs. Workers of one model share the budget."""
        return -(-self.env.max_frame // self.meta.max_session) if self.meta.distributed else self.env.max_frame

    @property
    def offline(self) -> bool:
        return bool(self.algorithm.cls.is_offline(self.algorithm.options))

    @property
    def relabels(self) -> bool:
        """Whether its memory gives steps other goals."""
        return bool(self.memory and self.memory.cls.relabels)

    @property
    def step_frames(self) -> int:
        """How far the clock moves at a time."""
        return (self.offline and self.memory and self.memory.get("batch_size")) or self.env.num_envs

    @property
    def eval_env(self) -> EnvOptions:
        """The task that it is scored on."""
        return EnvOptions.model_validate(self.env.for_evaluation(self.meta.eval.env if self.meta.eval.episodes else {}))

    @property
    def convolutional(self) -> bool:
        return any(net.get("conv_hid_layers") for net in (self.net, self.critic_net) if net)


def _block(choice: Choice | None, key: str = "name") -> dict[str, Any]:
    return {key: choice.name, **choice.to_dict()} if choice else {}
