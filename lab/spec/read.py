"""Reads JSON and YAML as people save them, and `-s PATH=VALUE`. Nothing here imports torch."""

import contextlib
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from lab.core.errors import SpecError, blaming, warn
from lab.spec.plain import TOO_DEEP, Block, plain, syntax_error, walk

_MAX_BYTES = 1_000_000
_MAX_JSON5_CHARACTERS = 50_000
"""The JSON5 parser is slow. Only single quotes, bare keys and the like need it."""
SUFFIXES = (".json", ".yaml", ".yml", ".json5", ".jsonc")
_ENCODINGS = ["utf_8", "cp1252", "latin_1", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]

_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)  # pasted along with a spec from a web page
_JSON_TOKEN = re.compile(
    r"""(?P<text>"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)"""
    r"|(?P<comment>(?://|\#)[^\n]*|/\*(?s:.*?)(?P<closed>\*/|\Z))|(?P<variable>\$\{\w+\})|(?P<space>[^\S\n\t ])"
)
_TRAILING_COMMA = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[\[{,]\s*+,|(,)(?=\s*+[\]}])""")


def read_file(path: Path, source: str) -> Any:
    with blaming(source):
        text = _CODE_FENCE.sub("", re.sub("\r\n?", "\n", _text(path, source)))
        if not text.strip():
            raise SpecError("is empty. Write a spec in it.")
        suffix = path.suffix.lower()
        is_yaml = suffix in (".yaml", ".yml") or (suffix not in SUFFIXES and text.lstrip()[0] not in "{[/")
        parsed = parse(text, is_yaml)
        values = plain(parsed)
    repeated = [f"{at}.{key}".lstrip(".") for at, block in walk(parsed) for key in getattr(block, "repeated", ())]
    if repeated:
        listed = ", ".join(repeated[:5]) + (", ..." if len(repeated) > 5 else "")
        warn(source, f"{listed}: repeated key; the last one counts.")
    return values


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


def parse(text: str, is_yaml: bool = False) -> Any:
    try:
        if is_yaml:
            from lab.spec.read_yaml import parse_yaml

            return parse_yaml(text)
        return _parse_json(text)
    except RecursionError:
        raise SpecError(TOO_DEEP) from None
    except ValueError as error:  # such as a number with thousands of digits
        raise SpecError(f"holds a value that cannot be read ({str(error).partition(';')[0]:.200}).") from None


def _text(path: Path, source: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot be read ({error.strerror}).") from None
    if len(data) > _MAX_BYTES:
        raise SpecError(f"is larger than {_MAX_BYTES:,} bytes, the limit for a spec file. Split it up.")
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, language_threshold=1)
    # Its favourite can garble a short file, such as UTF-8 with a lone €, so 8-bit text takes the first that fits.
    read = min(readings, key=lambda each: 0 if b"\0" in data else _ENCODINGS.index(each.encoding), default=None)
    if read is None or "\0" in (text := str(read)):
        raise SpecError("is not a text file. A spec is JSON or YAML, best saved as UTF-8.")
    if not read.encoding.startswith("utf"):
        warn(source, "is not UTF-8, so it was read as Windows-1252.")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _parse_json(text: str) -> Any:
    """No parser reads `#` comments or a bare `${name}`, and JSON5's reads 30 kB a second, so the text is first made
    standard where that is simple. Spaces take the place of what goes, so that positions stay right.
    """

    def standard(token: re.Match[str]) -> str:
        if token["text"] or token["closed"] == "":
            return token[0]
        return f'"{token[0]}"' if token["variable"] else re.sub(".", " ", token[0])

    cleaned = _TRAILING_COMMA.sub(lambda token: " " if token[1] else token[0], _JSON_TOKEN.sub(standard, text))
    try:
        return json.loads(cleaned, object_pairs_hook=Block)
    except json.JSONDecodeError as error:
        place, problem = (error.lineno, error.colno), error.msg.removesuffix(" at").removesuffix(" starting")
        if error.pos >= len(cleaned.rstrip()):
            raise syntax_error(text, *place, "it ends too soon. Close every { and [") from None
    if len(text) <= _MAX_JSON5_CHARACTERS:
        import json5

        try:
            return json5.loads(cleaned, object_pairs_hook=Block)
        except ValueError as error:
            found = re.search(r":(\d+) (.*) at column (\d+)", str(error), re.DOTALL)
            if found and (int(found[1]), int(found[3]) - 1) > place:  # it got past what stopped the strict parser
                place, problem = (int(found[1]), int(found[3])), " ".join(found[2].split())
    raise syntax_error(text, *place, problem[0].lower() + problem[1:])
