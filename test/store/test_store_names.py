import ast
import json
from pathlib import Path

import lab
from lab.core.state import Stateful


def declared_names():
    """Of each class that declares any. Classes may be renamed and moved, so theirs are left out."""
    found = []
    for path in Path(lab.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Assign) and "stored" in map(ast.unparse, node.targets):
                names = (node.value.value or "").split() if isinstance(node.value, ast.Constant) else ()
                found += [" ".join(sorted(name.partition("=")[0] for name in names))] if names else []
    return sorted(found)


def test_the_stored_names_are_those_of_the_current_format():
    """A name that goes, or that a resume comes to need, takes a new format version and a migration."""
    assert declared_names() == json.loads(Path(__file__).with_name("stored_names.json").read_text())


def test_an_attribute_can_be_renamed_without_changing_a_checkpoint():
    class Before(Stateful):
        __module__, stored = "lab.before", "count"
        count, scratch = 7, 1

    class After(Stateful):
        __module__, stored = "lab.after", "count=tally"
        tally = 0

    after = After()
    after.load_state_dict(Before().state_dict())
    assert (after.tally, after.state_dict()) == (7, {"count": 7})
