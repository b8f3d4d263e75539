"""YAML, with numbers as people mean them and a bound on what aliases expand to."""

import re
from typing import Any

import yaml

from lab.core.errors import SpecError
from lab.spec.plain import MAX_VALUES, TOO_DEEP, TOO_MANY, Block, syntax_error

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

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.values, self.sizes, self.repeated = 0, dict[yaml.Node, int](), dict[yaml.Node, list[str]]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts an alias as all that it stands for, before anything is built."""
        before, is_alias = self.values, self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if is_alias and node not in self.sizes:
            raise SpecError(TOO_DEEP)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self.values += self.sizes[node] if is_alias else not is_key
        self.sizes.setdefault(node, self.values - before)
        if self.values > MAX_VALUES:
            raise SpecError(TOO_MANY)
        if isinstance(node, yaml.MappingNode):  # before merging, since overriding a merged key is no repetition
            keys = (key.value for key, _ in node.value)
            self.repeated[node] = Block([(key, 0) for key in keys if isinstance(key, str) and key != "<<"]).repeated
        return node

    def block(self, node: yaml.MappingNode) -> Block:
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="expected a block of keys", problem_mark=node.start_mark)
        self.flatten_mapping(node)
        block = Block([(self.text(key), self.construct_object(value, deep=True)) for key, value in node.value])
        block.repeated = self.repeated[node]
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
        return yaml.load(re.sub(r"\$\{(\w+)\}", f"${_OPEN}\\1{_CLOSE}", text), _Loader)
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
