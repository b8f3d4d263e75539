"""Reads `-s PATH=VALUE`. Nothing here imports torch."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from lab.core.errors import SpecError, blaming
from lab.spec.read import parse


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    """`-s` arguments. A value is JSON if it reads as JSON, and text otherwise."""
    values = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise SpecError(f"-s {text}: should be PATH=VALUE, such as env.max_frame=50000.")
        with blaming(f"-s {key}"):
            values[key] = _value(value)
    return values


def _value(text: str) -> Any:
    if text.startswith(("{", "[", '"')):
        try:
            return parse(text)
        except SpecError as error:
            if '"' in text:
                raise
            raise SpecError(f"""{error} Text needs quotes that outlast the shell: -s 'key=["text"]'.""") from None
    if re.fullmatch(r"[-+]?[\d_.]{1,100}([eE][-+]?\d{1,2})?", text):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(text)
    return {"true": True, "false": False, "null": None, "None": None, "True": True, "False": False}.get(text, text)
