"""Tells whether a class, a function or a value of the caller's is the same as before, in any process."""

import contextlib
import inspect
import re
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from lab.core import sources
from lab.core.code_files import digest
from lab.core.links import held_by
from lab.core.objects import attributes
from lab.core.scripts import SCRIPTS, Script


def script_folder(script: str | None = None) -> Path:
    return Path(script or getattr(sys.modules["__main__"], "__file__", "cell")).resolve().parent


def hash_of(kind: str, name: str, thing: Any, folder: Path) -> tuple[str, bytes]:
    """It is "" for what lies whole in a file. Also returns the script that rebuilds it, if there is one."""
    with contextlib.suppress(Exception):
        (script := Script(folder, to_compare=True)).add(kind, name, thing)
        return digest(bytes(script)) if script.defines else "", bytes(script)
    return digest(repr(_outline(getattr(thing, "entry_point", None) or thing, folder, {})).encode()), b""


def _outline(thing: Any, folder: Path, seen: dict[int, Any], name: str = "") -> Any:
    """Of what no script can rebuild: its bytecode and all that this reads. A lock or a secret counts by its type."""
    with contextlib.suppress(Exception):
        (script := Script(folder, to_compare=True)).add("main", "value", {name: thing})
        return digest(bytes(script))
    if id(thing) in seen:
        return None
    seen[id(thing)] = thing
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_names, [_outline(x, folder, seen) for x in thing.co_consts]
    if isinstance(thing, type):
        held = {key: x for key, x in vars(thing).items() if inspect.isfunction(x) or not re.match("__|_abc_", key)}
        held |= {f"base {index}": base for index, base in enumerate(thing.__bases__)}
    elif inspect.isfunction(thing):
        held = {key: thing.__globals__[key] for key in sources.names_in(thing.__code__) if key in thing.__globals__}
        held |= (attributes(thing) or {}) | {"<code>": [thing.__code__, thing.__defaults__, thing.__kwdefaults__]}
    elif isinstance(thing, property | classmethod | staticmethod):
        held = {"": thing.fget if isinstance(thing, property) else thing.__func__}
    else:
        held = held_by(thing) | ({"class": type(thing)} if type(thing).__module__ in SCRIPTS else {})
    return type(thing).__name__, [(repr(key), _outline(x, folder, seen, str(key))) for key, x in held.items()]
