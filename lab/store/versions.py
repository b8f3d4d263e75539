"""The installed packages that a run uses, for run.json."""

import contextlib
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym

from lab.core import sources
from lab.core.snapshot import current
from lab.env.make import EXTRAS
from lab.env.options import is_atari
from lab.spec.plain import walk

_ALWAYS = ("lockstep-lab", "torch", "numpy", "gymnasium")


def versions(spec: dict[str, Any], mode: str) -> dict[str, str]:
    """Of the lab's core, of what the spec and its code name, and of what those need and have loaded."""
    names = [*_ALWAYS, *["ray", "optuna"] * (mode in ("search", "study"))]
    modules = {module.partition(".")[0] for module in _modules(spec)} - {"lab", *_ALWAYS, *sys.stdlib_module_names}
    for module in sorted(modules - set(current().names())):
        for found in list(metadata.distributions(name=module))[:1] or _providers(module):
            needs = (re.split(r"[^\w.-]", line)[0] for line in found.requires or ())
            names += [found.name, *(name for name in needs if name.replace("-", "_") in sys.modules)]
    known = {"python": platform.python_version()}
    for name in filter(None, names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            known[name] = known.get(name) or metadata.version(name)
    return known


def _providers(module: str) -> list[metadata.Distribution]:
    """Of one whose package has another name, as cv2's has."""
    names = metadata.packages_distributions().get(module, []) if module in sys.modules else []
    return list(map(metadata.distribution, names))


def _modules(spec: dict[str, Any]) -> Iterator[str]:
    blocks = [spec["env"], spec["meta"]["eval"], spec.get("study"), spec.get("search")]
    texts = (text for _, x in walk(blocks) for text in (x if isinstance(x, dict) else [x]) if isinstance(text, str))
    for word in (*texts, *(word for key in current().code for word in sources.strings(current().files[key]))):
        entry = getattr(gym.registry.get(word.rpartition(":")[2]), "entry_point", None) or ""
        for name in (word, entry if isinstance(entry, str) else f"{getattr(entry, '__module__', '')}:"):
            yield from re.findall(r"^(\w+)[\w.]*:(?!/)", name)
            yield from (needs for prefix, (_, needs) in EXTRAS.items() if name.startswith(prefix))
        yield from ["ale_py"] * is_atari(word)
    yield from (entry.partition(":")[0] for entry in spec["meta"]["imports"] if not Path(entry).is_absolute())
    for key in current().code:
        yield from sources.modules_named(current().files[key], [], Path(current().origins[key]).parent)
