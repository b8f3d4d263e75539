"""The mode that shows what a spec can name."""

import shutil
import textwrap
from argparse import Namespace
from pathlib import Path

from lab.core.errors import SpecError, suggest
from lab.core.snapshot import Snapshot
from lab.spec.load import load_spec, shipped_specs
from lab.spec.publish import DEFAULTS_NOTE, Entry, catalog


def list_mode(targets: list[str], arguments: Namespace) -> bool:
    if len(targets) > 1:
        raise SpecError("list takes at most one name: [NAME] list")
    if targets and targets[0].endswith(".py"):
        _show_file(targets[0])
    elif targets:
        _show(targets[0])
    else:
        _overview()
    return True


def _overview() -> None:
    for heading, entries in catalog().items():
        print(heading)
        for entry in entries:
            _print(": ".join(filter(None, [", ".join(entry.names), entry.doc])), 2)
            _print("  ".join(f"{option.key}={option.default.replace(' ', '')}" for option in entry.options), 6)
        print()
    print("Shipped specs")
    shipped = shipped_specs()
    for name, path in shipped.items():
        print(f"  {name:{max(map(len, shipped))}}  {_purpose(str(path))}")
    print()
    more = "NAME list shows one in full, with the type and meaning of each option. FILE.py list shows your own."
    _print(f"{more} {DEFAULTS_NOTE}", 0)


def _purpose(file: str) -> str:
    try:
        spec = load_spec(file)
    except SpecError as error:
        return str(error).removeprefix(f"{file}: ")
    if spec.study:
        return f"a study of {', '.join(spec.study['variants'])}"
    searches = ", with a search" if spec.search else ""
    return f"{spec.algorithm.name} on {spec.env.name}, {spec.env.max_frame:,} frames{searches}"


def _show(name: str) -> None:
    entries = {alias: entry for entries in catalog().values() for entry in entries for alias in entry.names}
    shipped = shipped_specs()
    if name in shipped:
        print(shipped[name].read_text(encoding="utf-8"), end="")
    elif found := [entry for alias, entry in entries.items() if alias.lower() == name.lower()]:
        _describe(found[0])
    else:
        raise SpecError(f"there is no component or shipped spec called {name!r}. {suggest(name, [*entries, *shipped])}")


def _show_file(file: str) -> None:
    if not Path(file).is_file():
        raise SpecError(f"{file}: there is no such file.")
    with Snapshot() as code:
        code.run([str(Path(file).absolute())])
        names = {name for _, name in code.classes}
        found = [entry for entries in catalog().values() for entry in entries if names.intersection(entry.names)]
    if not found:
        raise SpecError(f"{file}: has no algorithm, memory, net or tracker that is marked with @lab.register.")
    for entry in found:
        _describe(entry)
        print()


def _describe(entry: Entry) -> None:
    print(", ".join(entry.names))
    for line in (entry.doc, *entry.facts):
        _print(line, 2)
    print()
    for option in (*entry.options, *entry.elsewhere):
        _print(f"{option.key} = {option.default}  ({option.type})", 2)
        _print(option.doc, 6)
    if entry.facts:
        print()
        _print(DEFAULTS_NOTE, 0)


def _print(text: str, indent: int) -> None:
    width, margin = max(40, min(120, shutil.get_terminal_size((120, 24)).columns)), " " * indent
    for line in textwrap.wrap(text, width, initial_indent=margin, subsequent_indent=margin, break_long_words=False):
        print(line)
