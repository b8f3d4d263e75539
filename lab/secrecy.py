"""Keeps secrets out of what is stored and shared: `${env:NAME}` in a spec, and keys that are named like one."""

import os
import re
from collections.abc import Iterator
from typing import Any

from lab.errors import SpecError

VARIABLE = re.compile(r"\$\{env:(\w+)\}")
_NAMES = re.compile(
    r"(?i)(api|access|secret|private|auth|license)[-_]?key|secret|passw(or)?d|passphrase|credential"
    r"|(token|(?<![a-z])auth|authorization|cookie)$"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@|[?&](?:\w*_)?(?:api)?(?:key|token|secret|password)=([^&\s]+)")


def is_secret(path: str) -> bool:
    """Whether a key on this dotted path is named like a secret."""
    keys = path.split("__")[0].split(".")
    return "log_info" not in keys and any(map(_NAMES.search, keys))


def expanded(text: str, path: str) -> str:
    """With each `${env:NAME}` filled in. Call it where the value is needed, and keep the result nowhere."""
    for name in VARIABLE.findall(text):
        if name not in os.environ:
            raise SpecError(
                f"{path}: the environment variable {name} is not set. Set it, on each machine that runs this."
            )
    return VARIABLE.sub(lambda found: os.environ[found[1]], text)


def masked(value: Any, path: str = "") -> Any:
    """A copy of a spec or a part of one, with `${env:KEY}` in place of each secret, so that it can still be used."""
    if isinstance(value, dict):
        return {key: masked(inner, f"{path}.{key}") for key, inner in value.items()}
    if isinstance(value, list):
        return [masked(inner, path) for inner in value]
    if not (isinstance(value, str) and value) or VARIABLE.search(value):
        return value
    name = re.sub(r"\W", "_", path.split("__")[0].rpartition(".")[2]).upper()
    return f"${{env:{name}}}" if is_secret(path) or _PASSWORD_IN_URL.search(value) else value


def unmasked(value: Any, source: Any, path: str = "") -> Any:
    """The reverse of `masked`, as far as `source` has the secrets at the same places."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: unmasked(inner, source.get(key), f"{path}.{key}") for key, inner in value.items()}
    if isinstance(value, list) and isinstance(source, list) and len(value) == len(source):
        return [unmasked(*pair, path) for pair in zip(value, source, strict=True)]
    return source if isinstance(source, str) and masked(source, path) == value else value


def scrubbed(text: str, spec: Any) -> str:
    """A message without the spec's secrets, which an env or a library may have quoted."""
    for secret in sorted(_secrets_in(spec, masked(spec)), key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def _secrets_in(value: Any, shown: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _secrets_in(value[key], shown[key])
    elif isinstance(value, str):
        yield from (os.environ.get(name, "") for name in VARIABLE.findall(value))
        yield from [value, *map("".join, _PASSWORD_IN_URL.findall(value))] * (value != shown)
