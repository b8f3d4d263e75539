"""Describes every block of options, for `list` and for the reference page.

`python -m lab.spec.publish docs` writes that page and the JSON Schema.
"""

import argparse
import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic_core import PydanticUndefined
from pydash import group_by

from lab.algorithm.temperature import EntropyAnneal
from lab.core import registry
from lab.core.options import Options, per_row_keys
from lab.core.registry import options_of
from lab.env.options import EnvOptions
from lab.net.optimizers import OPTIMIZERS
from lab.net.torch_optimizer import TorchOptimizer
from lab.ops.losses import LOSSES
from lab.ops.schedules import RATE_SCHEDULERS, Schedule
from lab.spec import auto
from lab.spec.meta_options import SCHEDULERS, MetaOptions, StudyOptions
from lab.spec.schema import model_schema, spec_schema

_EXAMPLE_FRAMES = EnvOptions.model_fields["max_frame"].default
DEFAULTS_NOTE = f"Defaults that depend on the env block are shown for one env and {_EXAMPLE_FRAMES:,} frames."
DEFAULTS_NOTE += ' Trials that differ only in keys marked "Packs" train as one batch.'
_KINDS: dict[str, registry.Kind] = {
    "Algorithms (agent.algorithm.name)": "algorithm",
    "Memories (agent.memory.name)": "memory",
    "Nets (agent.net.type)": "net",
    "Trackers (meta.trackers)": "tracker",
}
_NAMED_BLOCKS: dict[str, tuple[type[Options], ...]] = {
    "Optimisers (optim_spec)": (*OPTIMIZERS, TorchOptimizer),
    "Rate schedulers (lr_scheduler_spec)": RATE_SCHEDULERS,
    "Losses (loss_spec)": LOSSES,
    "Search schedulers (meta.search_scheduler)": SCHEDULERS,
}
_BLOCKS: dict[str, type[Options]] = {"env": EnvOptions, "meta": MetaOptions, "study": StudyOptions}
_BLOCKS |= {"schedule": Schedule, "entropy_anneal": EntropyAnneal}
_TYPE_WORDS = {"integer": "whole number", "string": "text", "boolean": "true or false", "object": "block"}
_MODEL_WORDS = {
    "Schedule": "schedule",
    **{model.__name__: "optimiser" for model in _NAMED_BLOCKS["Optimisers (optim_spec)"]},
    **{model.__name__: "rate scheduler" for model in RATE_SCHEDULERS},
    **{model.__name__: "loss" for model in LOSSES},
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Option(NamedTuple):
    key: str
    type: str
    default: str
    doc: str


class Entry(NamedTuple):
    names: list[str]
    """Its name, then its aliases."""
    doc: str
    options: list[Option]
    facts: Sequence[str] = ()
    elsewhere: Sequence[Option] = ()
    """The keys that an algorithm adds to `net` and `memory`."""


def catalog() -> dict[str, list[Entry]]:
    """Entries by heading."""
    found = {heading: list(_components(kind)) for heading, kind in _KINDS.items()}
    found[next(iter(_KINDS))].insert(0, Entry([auto.AUTO], " ".join(str(auto.__doc__).split()), []))
    found |= {heading: list(map(_named_block, models)) for heading, models in _NAMED_BLOCKS.items()}
    found["Other blocks"] = [entry for path, model in _BLOCKS.items() for entry in _blocks(path, model)]
    return {heading: entries for heading, entries in found.items() if entries}


def _named_block(model: type[Options]) -> Entry:
    name, options = model.model_fields["name"], [option for option in _options(model) if option.key != "name"]
    return Entry([model.__name__ if name.is_required() else name.default], _summary(model), options)


def _blocks(path: str, annotation: Any) -> Iterator[Entry]:
    """Those in a type, and in their keys. Schedules and named blocks are described once, elsewhere."""
    if annotation is _BLOCKS.get(path) or Options in getattr(annotation, "__bases__", ()):
        yield Entry([path], _summary(annotation), _options(annotation))
        for key, field in annotation.model_fields.items():
            yield from _blocks(f"{path}.{key}", field.annotation)
    for inner in get_args(annotation):
        yield from _blocks(path, inner)


def _components(kind: registry.Kind) -> Iterator[Entry]:
    classes: Any = registry.components(kind)
    for cls, own in sorted(group_by(list(classes), classes.get).items(), key=lambda item: item[1][0].lower()):
        yield _algorithm(cls, own) if kind == "algorithm" else Entry(own, _summary(cls), _options(options_of(cls)))


def _algorithm(cls: Any, names: list[str]) -> Entry:
    defaults = cls.defaults(1, _EXAMPLE_FRAMES)
    defaults |= {"env": {"return_size": cls.return_size} | defaults.get("env", {})}
    elsewhere, remaining = [], []
    models = {"net": cls.NetOptions or Options, "memory": cls.MemoryOptions, "env": Options, "meta": Options}
    for block, model in models.items():
        values = defaults.get(block, {})
        elsewhere += [option._replace(key=f"{block}.{option.key}") for option in _options(model, values)]
        remaining += [f"{block}.{key} {_json(value)}" for key, value in values.items() if key not in model.model_fields]
    memories = [
        name
        for name, memory in sorted(registry.components("memory").items())
        if memory.kind in cls.memory_kinds
        if name == "Replay" or not cls.is_offline(options_of(cls).model_construct())
    ]
    facts = [f"Actions: {', '.join(cls.kinds_of_action())}.", f"Memories: {', '.join(memories) or 'none'}."]
    if remaining:
        facts.append(f"Other defaults: {', '.join(remaining)}.")
    return Entry(names, _summary(cls), _options(options_of(cls), defaults.get("algorithm")), facts, elsewhere)


def _options(model: type[Options], defaults: dict[str, Any] | None = None) -> list[Option]:
    schemas, options = model_schema(model)["properties"], []
    for key, info in model.model_fields.items():
        default = (defaults or {}).get(key, info.get_default(call_default_factory=True))
        doc = " ".join((info.description or "").split()) + " Packs." * (key in per_row_keys(model))
        options.append(Option(key, _type_text(schemas[key]), _json(default), doc))
    return options


def _json(value: Any) -> str:
    if isinstance(value, Schedule) and value.name == "no_decay":
        value = value.start_val
    elif isinstance(value, Options):
        name = {"name": value.name} if hasattr(value, "name") else {}
        value = name | value.model_dump(mode="json", exclude_defaults=True)
    return "required" if value is PydanticUndefined else json.dumps(value, default=str)


def _type_text(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _MODEL_WORDS.get(schema["$ref"].rpartition("/")[2], "block")
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(map(_type_text, schema["anyOf"])))
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return " or ".join(map(json.dumps, values)) if len(values) <= 5 else "name"
    if schema.get("type") == "array":
        return f"list of {schema['maxItems']}" if schema.get("minItems", -1) == schema.get("maxItems") else "list"
    bounds = [f"{sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if abs(schema.get(key, 2**53)) < 2**53]
    return f"{_TYPE_WORDS.get(schema.get('type', ''), schema.get('type', 'any'))} {', '.join(bounds)}".strip()


def _summary(cls: type) -> str:
    """The first paragraph of its own docstring."""
    return " ".join(inspect.cleandoc(cls.__dict__.get("__doc__") or "").partition("\n\n")[0].split())


def _reference() -> str:
    sections = catalog()
    parts = [
        "# Reference",
        "Every key of a [spec](specs.md). `python -m lab.spec.publish docs` writes this page from the options models, "
        f"and `run-lab NAME list` prints one entry. {DEFAULTS_NOTE}",
    ]
    for heading, entries in sections.items():
        parts.append(f"## {heading}")
        for names, doc, options, facts, elsewhere in entries:
            rows = [(f"`{key}`", kind, f"`{default}`", meaning) for key, kind, default, meaning in options]
            parts += [f"### {', '.join(names)}", " ".join([doc, *facts]).strip()]
            parts.append(_table(["Key", "Type", "Default", "Meaning"], rows))
            if keys := ", ".join(f"`{option.key}: {option.default}`" for option in elsewhere):
                parts.append(f"[Adds](#keys-that-algorithms-add) {keys}.")
    added = {option.key: option for entries in sections.values() for entry in entries for option in entry.elsewhere}
    parts += [
        "## Keys that algorithms add",
        "These go in `agent.net` and `agent.memory`. Each algorithm above lists those it takes, with its defaults.",
        _table(["Key", "Type", "Meaning"], [(f"`{key}`", one.type, one.doc) for key, one in sorted(added.items())]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(headings: list[str], rows: Sequence[Sequence[str]]) -> str:
    top, *lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headings, *rows))
    return "\n".join([top, "|---" * len(headings) + "|", *lines]) if rows else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    schema = json.dumps(spec_schema(), indent=1, ensure_ascii=False)
    for name, text in (("reference.md", _reference()), ("spec.schema.json", f"{schema}\n")):
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
        print(folder / name)
