"""Carries the user's components and env ids to a process that was not forked from this one."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from lab.core import registry
from lab.spec.imports import run_imports


class ShippedComponents:
    """What a fresh process needs to know the user's components: the spec's imports, and classes from a notebook.

    A forked process has them all already, so they are packed only if this object is pickled.
    """

    def __init__(self, imports: Sequence[str], modules: Sequence[str] = (), packed: Sequence[bytes] = ()) -> None:
        self.imports, self.modules, self.packed = list(imports), modules, packed

    def __reduce__(self) -> tuple[Any, ...]:
        components = [entry for entry in registry.user_components() if not _is_importable(entry[0])]
        modules = [cls.__module__ for cls, _ in registry.user_components() if _is_installed(cls)]
        packed = self.packed or [*map(cloudpickle.dumps, components), *_registered_envs()]
        return ShippedComponents, (self.imports, list(dict.fromkeys([*self.modules, *modules])), packed)

    def install(self) -> None:
        """The spec may use none of the other components, so one that cannot load here matters only if it is named."""
        run_imports(self.imports)
        for module in self.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        for packed in self.packed:
            with contextlib.suppress(ImportError):
                item = cloudpickle.loads(packed)  # from this run's own parent process, never from a file
                if isinstance(item, tuple):
                    registry.register(*item)
                else:
                    gym.registry.setdefault(item.id, item)


def _is_importable(cls: Any) -> bool:
    return bool(cls.__module__ != "__main__" and "<locals>" not in cls.__qualname__)


def _is_installed(cls: type) -> bool:
    return _is_importable(cls) and not getattr(sys.modules.get(cls.__module__), "__from_spec__", False)


def _registered_envs() -> Iterator[bytes]:
    """Every id but Gymnasium's own, since the calling script may have imported the package that registers it."""
    for spec in list(gym.registry.values()):
        entry = spec.entry_point
        if not (isinstance(entry, str) and entry.startswith(("gymnasium.", "ale_py."))):
            with contextlib.suppress(Exception):  # one that cannot be packed matters only if the spec names it
                if isinstance(entry, str) and entry.startswith("__main__:"):
                    entry = cast(Any, load_env_creator(entry))
                yield cloudpickle.dumps(replace(spec, entry_point=entry))
