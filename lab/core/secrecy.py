"""Keeps secrets out of what is stored and shared: `${env:NAME}` in a spec, and keys that are named like one."""

import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

from lab.core.errors import SpecError

VARIABLE = re.compile(r"\$\{env:(\w+)\}")
_WORDS = r"(api|access|secret|private|auth|license)[-_]?(key|token)|passw(or)?d|passphrase|credentials?"
_CREDENTIALS = re.compile(rf"(?i)({_WORDS})$")
_NAMES = re.compile(rf"(?i){_WORDS}|(secret|pwd|token|(?<![a-z])(pass|auth)|authorization|cookie)$")
_DOUBTFUL_NAMES, _GENERATED = re.compile(r"(?i)secret|keys?$|tokens$"), re.compile(r"^sk[-_]|(?=\w*\d)[a-zA-Z\d]{7,}")
"""A key such as `sort_key` holds a secret only if its value looks as though a machine made it up."""
_PASSWORD_IN_URL = re.compile(
    r"(?i)://[^/\s:@]*:([^/\s@]+)@|[?&](?:\w*_)?(?:api)?(?:key|token|secret)=([^&\s]+)|(?:password|pwd)=([^&;\s]+)"
)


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


def masked(value: Any, path: str = "", apart: bool = False) -> Any:
    """A copy of a spec or a part of one, with `${env:KEY}` in place of each secret, so that it can still be used.

    With `apart`, values that may also set the task, as a `player_token` would, keep four digits that tell them apart.
    """
    if isinstance(value, dict):
        return {key: masked(inner, f"{path}.{key}", apart) for key, inner in value.items()}
    if isinstance(value, list):
        return [masked(inner, path, apart) for inner in value]
    name = re.sub(r"\W", "_", path.split("__")[0].rpartition(".")[2]).upper()
    if isinstance(value, str) and value and not VARIABLE.search(value):
        doubtful, public = _DOUBTFUL_NAMES.search(name) and _GENERATED.search(value), _PASSWORD_IN_URL.sub("", value)
        secret = is_secret(path) or doubtful or public != value
    else:
        secret, public = type(value) is int and bool(_CREDENTIALS.search(name)), str(value)
    digits = f" #{zlib.crc32(public.encode()) % 10_000:04}" if apart and not _CREDENTIALS.search(path) else ""
    return f"${{env:{name}}}{digits}" if secret else value


def unmasked(value: Any, source: Any, path: str = "") -> Any:
    """The reverse of `masked`, as far as `source` has the secrets at the same places."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: unmasked(inner, source.get(key), f"{path}.{key}") for key, inner in value.items()}
    if isinstance(value, list) and isinstance(source, list) and len(value) == len(source):
        return [unmasked(*pair, path) for pair in zip(value, source, strict=True)]
    return source if isinstance(source, str | int) and masked(source, path) == value else value


def scrubbed(text: str, spec: Any) -> str:
    """A message without the spec's secrets, which an env or a library may have quoted."""
    for secret in sorted(_secrets_in(spec, masked(spec)), key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def _secrets_in(value: Any, shown: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _secrets_in(value[key], shown[key])
    elif isinstance(value, int) and value != shown:
        yield str(value)
    elif isinstance(value, str):
        yield from (os.environ.get(name, "") for name in VARIABLE.findall(value))
        yield from [value, *map("".join, _PASSWORD_IN_URL.findall(value))] * (value != shown)
