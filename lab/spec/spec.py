"""A validated spec, which knows which of its values are defaults."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pydash
from pydantic import ValidationError

from lab.core.options import Options, over_defaults
from lab.core.registry import Choice
from lab.env.options import EnvOptions
from lab.net.options import NetOptions, TrainingOptions
from lab.ops.streams import derive_seed
from lab.spec.meta_options import MetaOptions
from lab.spec.released import began_by, was_saved

AGENT_KEYS = {"algorithm": "name", "memory": "name", "net": "type", "critic_net": "type"}
"""Each part, and the key that names its class."""
_DERIVED_META = ("meta.log_frequency", "meta.eval.frequency", "meta.eval.max_t", "meta.distributed")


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
    demos: str | None
    search: Any
    """As written. Only `search` and `check` look inside, so a broken block does not stop `train`."""
    study: Any
    """As written, likewise."""
    source: str
    """Where it came from, for messages."""
    written: dict[str, Any] = field(compare=False, repr=False)
    """What it was resolved from."""
    defaults: dict[str, dict[str, Any]] = field(compare=False, repr=False)
    """By block, what keys that are left out get in place of the defaults of the block's model."""
    choices: tuple[str, ...] = field(default=(), compare=False)
    """If Auto chose its agent: what it chose, and why."""
    names: tuple[str, ...] = field(default=(), compare=False)
    """Those that the Python objects in it were given."""
    implied_keys: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of keys that nobody wrote, but that hold another dialect's defaults."""

    def session_seed(self, session: int) -> int:
        return derive_seed(self.meta.seed, session)

    @property
    def explanation(self) -> str:
        return "\n- ".join(["Auto chose:", *self.choices])

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON with every default filled in, which resolves to this spec again."""
        agent: dict[str, Any] = {part: _block(getattr(self, part), key) for part, key in AGENT_KEYS.items()}
        agent = {key: x for key, x in (agent | {"demos": self.demos}).items() if x or key in ("memory", "net")}
        meta = self.meta.model_dump(mode="json") | {"trackers": [_block(tracker) for tracker in self.trackers]}
        blocks = copy.deepcopy({key: block for key in ("search", "study") if (block := getattr(self, key))})
        return {"name": self.name, "agent": agent, "env": self.env.model_dump(mode="json"), "meta": meta, **blocks}

    def blocks(self) -> Iterator[tuple[str, Options]]:
        """With their paths. A component has two: its own keys, and those that the algorithm adds."""
        for part in AGENT_KEYS:
            if choice := getattr(self, part):
                yield from ((f"agent.{part}", choice.options), (f"agent.{part}", choice.added))
        yield from (("env", self.env), ("meta", self.meta))

    def adjusted(self, values: Mapping[str, Any]) -> Self:
        """With these keys of its blocks replaced, unchecked, so that no default follows. It need not have them all."""

        def changed(at: str, block: Any) -> Any:
            return block.model_copy(update={key: values[path] for key, _ in block if (path := f"{at}.{key}") in values})

        parts: dict[str, Any] = {"env": changed("env", self.env), "meta": changed("meta", self.meta)}
        for part in AGENT_KEYS:
            if one := getattr(self, part):
                options, added = (changed(f"agent.{part}", block) for block in (one.options, one.added))
                parts[part] = replace(one, options=options, added=added)
        return replace(self, **parts)

    def is_default(self, path: str, left_out: str | None = None) -> bool:
        """Whether `path` would hold the same value if it were left out, or else the block `left_out` that it is in."""
        for at, block in self.blocks():
            key, fields = path.removeprefix(f"{at}."), type(block).model_fields
            if path.startswith(f"{at}.") and key.partition(".")[0] in fields:
                given = block.model_dump()
                value = pydash.get(given, key)
                pydash.unset(given, (left_out or path).removeprefix(f"{at}."))
                with contextlib.suppress(ValidationError):  # a default may follow other keys, so only its model knows
                    given = over_defaults(given, {name: x for name, x in self.defaults[at].items() if name in fields})
                    return bool(pydash.get(block.model_validate(given).model_dump(), key) == value)
                return False
        part, _, key = path.removeprefix("agent.").partition(".")
        if part not in AGENT_KEYS or not (choice := getattr(self, part)):
            return not (path == "agent.demos" and self.demos)
        if not key:
            return all(self.is_default(f"{path}.{name}") for name in _block(choice, AGENT_KEYS[part]))
        return key != AGENT_KEYS[part] or choice.name == self.defaults[f"agent.{part}"].get(key)

    def default_paths(self, *blocks: str) -> list[str]:
        """The keys of these blocks that hold their defaults."""
        filled = self.to_dict()
        return [path for at in blocks for key in pydash.get(filled, at, ()) if self.is_default(path := f"{at}.{key}")]

    @property
    def is_filled_in(self) -> bool:
        """Whether it was written with its defaults in place, as a saved spec is."""
        return was_saved(self.written) or not any(_absent(self.to_dict()["agent"], self.written["agent"], "agent"))

    @cached_property
    def derived_paths(self) -> list[str]:
        """The keys that nobody chose, whose defaults a search or a study works out again for each trial."""
        filled = pydash.pick(self.to_dict(), "agent", "env")
        absent = sorted(set(_absent(filled, self.written, "")) - {"agent.algorithm.name"})
        absent += ["agent.algorithm.name"] * bool(self.choices)
        absent += [path for path in _DERIVED_META if not pydash.has(self.written, path)]
        if not self.is_filled_in:
            return absent
        usual = self.default_paths(*(f"agent.{part}" for part in AGENT_KEYS), "env")
        return list(dict.fromkeys([*absent, *usual, *filter(self.is_default, _DERIVED_META)]))

    def without(self, paths: Iterable[str]) -> dict[str, Any]:
        """`to_dict` with these paths left out."""
        raw = self.to_dict()
        for path in paths:
            pydash.unset(raw, path)
        return raw

    @property
    def session_frames(self) -> int:
        """The frames that each session runs. Workers of one model share the budget."""
        return -(-self.env.max_frame // self.meta.max_session) if self.meta.distributed else self.env.max_frame

    @property
    def early_rows(self) -> list[int]:
        """The frames of further rows of train.csv, so that a long run has something to show within seconds."""
        usual = self.meta.log_frequency == self.session_frames // 100 and not began_by(self.meta.defaults, "1.1")
        return [2**power for power in range(9, self.meta.log_frequency.bit_length() - 1)] if usual else []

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
        return self._other_env(self.meta.eval.env if self.meta.eval.episodes else {})

    @property
    def final_training_env(self) -> EnvOptions:
        return self._other_env({})

    @property
    def test_env(self) -> EnvOptions:
        return self._other_env(self.meta.test.env if self.meta.test else {})

    def _other_env(self, changes: Mapping[str, Any]) -> EnvOptions:
        return EnvOptions.model_validate(self.env.for_evaluation(changes))

    @property
    def demonstrator(self) -> str | None:
        """The rule whose play `agent.demos` stands for, if that is a label of `meta.baselines`."""
        return self.meta.baselines.get(self.demos or "")

    @property
    def convolutional(self) -> bool:
        return any(net.get("conv_hid_layers") for net in (self.net, self.critic_net) if net)


def _block(choice: Choice | None, key: str = "name") -> dict[str, Any]:
    return {key: choice.name, **choice.to_dict()} if choice else {}


def _absent(filled: dict[str, Any], written: Any, at: str) -> Iterator[str]:
    """The keys of components and of `env` that `written` lacks, and those of any schedule or optimiser that it has."""
    written = written if isinstance(written, dict) else {}
    for key, value in filled.items():
        is_block = isinstance(value, dict) and at in ("", "agent")
        if is_block or (key.endswith("_spec") and isinstance(value, dict) and isinstance(written.get(key), dict)):
            yield from _absent(value, written.get(key), f"{at}.{key}".lstrip("."))
        elif key not in written:
            yield f"{at}.{key}"
