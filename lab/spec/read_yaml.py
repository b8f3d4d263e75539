"""YAML, with numbers as people mean them and a bound on what aliases expand to."""

import re
from collections import Counter
from typing import Any

import yaml

from lab.core.errors import SpecError
from lab.spec.plain import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Block, syntax_error

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*$")
_REAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?$")
_LAYOUT_SPACE = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # where a pasted no-break space means a space
# The braces of a ${variable} would end a {flow: map}, so private-use characters stand in for them while parsing.
_OPEN, _CLOSE = "\ue000", "\ue001"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. This does none of that."""

    yaml_implicit_resolvers = {
        first: [entry for entry in entries if entry[0] in (f"{_TAG}bool", f"{_TAG}null", f"{_TAG}merge")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    repeated: dict[int, list[str]]
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > 2 * MAX_VALUES:  # keys count too
            raise SpecError(TOO_MANY)
        return super().compose_node(parent, index)

    def block(self, node: yaml.MappingNode) -> Block:
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="expected a block of keys", problem_mark=node.start_mark)
        self.flatten_mapping(node)
        block = Block([(self.text(key), self.construct_object(value, deep=True)) for key, value in node.value])
        block.repeated = self.repeated.get(id(node), [])  # overriding a merged key is no repetition
        return block

    def decimal(self, node: yaml.ScalarNode) -> int:
        return int(self.text(node))

    def text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node)).replace(_OPEN, "{").replace(_CLOSE, "}")


_Loader.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _REAL, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.decimal)
_Loader.add_constructor(f"{_TAG}str", _Loader.text)
_Loader.add_constructor(f"{_TAG}map", _Loader.block)


def parse_yaml(text: str) -> Any:
    text = _LAYOUT_SPACE.sub(lambda found: found[0].replace("\xa0", " "), text)
    try:
        loader = _Loader(re.sub(r"\$\{(\w+)\}", f"${_OPEN}\\1{_CLOSE}", text))
        if (root := loader.get_single_node()) is None:
            return None
        loader.repeated = _survey(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else str(error.problem)
        if error.context and error.context_mark and error.context_mark.line != mark.line:
            problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
        raise syntax_error(text, mark.line + 1, mark.column + 1, problem) from None
    except yaml.reader.ReaderError as error:
        lines = text[: error.position].split("\n")
        raise syntax_error(text, len(lines), len(lines[-1]) + 1, "remove this control character") from None
    except (LookupError, AttributeError, TypeError):  # what PyYAML raises for `!!bool maybe` and the like
        raise SpecError("holds a value that does not fit its !!tag. Remove the tag.") from None


def _survey(root: yaml.Node) -> dict[int, list[str]]:
    """Follows every alias before anything is built. Returns the repeated keys of each block."""
    repeated, waiting, seen = {}, [(root, 0)], 1
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        inner = node.value
        if isinstance(node, yaml.MappingNode):
            keys = Counter(key.value for key, _ in node.value if isinstance(key.value, str) and key.value != "<<")
            repeated[id(node)] = [key for key, count in keys.items() if count > 1]
            inner = [value for _, value in node.value]
        seen += len(inner)
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            raise SpecError(TOO_DEEP if depth > MAX_DEPTH else TOO_MANY)
        waiting += [(value, depth + 1) for value in inner]
    return repeated
