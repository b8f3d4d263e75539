"""Writes the reference page and the JSON Schema: `python -m lab.spec.publish docs`."""

import argparse
import json
from pathlib import Path

from lab.spec.catalog import DEFAULTS_NOTE, Entry, Option, catalog
from lab.spec.schema import spec_schema


def generated_files() -> dict[str, str]:
    schema = json.dumps(spec_schema(), indent=1, ensure_ascii=False)
    return {"reference.md": _reference(), "spec.schema.json": f"{schema}\n"}


def _reference() -> str:
    sections = catalog(built_in_only=True)
    parts = [
        "# Reference",
        "Every key of a [spec](specs.md). `python -m lab.spec.publish docs` writes this page from the options models, "
        f"and `run-lab NAME list` prints one entry. {DEFAULTS_NOTE}",
    ]
    for heading, entries in sections.items():
        parts.append(f"## {heading}")
        for entry in entries:
            parts += _entry(entry)
    added = {option.key: option for entries in sections.values() for entry in entries for option in entry.elsewhere}
    rows = [f"| `{key}` | {_cell(option.type)} | {_cell(option.doc)} |" for key, option in sorted(added.items())]
    parts += [
        "## Keys that algorithms add",
        "These go in `agent.net` and `agent.memory`. Each algorithm above lists those it takes, with its defaults.",
        "\n".join(["| Key | Type | Meaning |", "|---|---|---|", *rows]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(entry: Entry) -> list[str]:
    added = ", ".join(f"`{option.key}: {option.default}`" for option in entry.elsewhere)
    return [
        f"### {', '.join(entry.names)}",
        " ".join([entry.doc, *entry.facts]).strip(),
        _table(entry.options) if entry.options else "",
        added and f"[Adds](#keys-that-algorithms-add) {added}.",
    ]


def _table(options: list[Option]) -> str:
    rows = [f"| `{key}` | {_cell(kind)} | `{default}` | {_cell(doc)} |" for key, kind, default, doc in options]
    return "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, text in generated_files().items():
        (folder / name).write_text(text, encoding="utf-8")
        print(folder / name)
