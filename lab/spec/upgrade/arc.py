"""TorchArc's graphs, as the list of layers that they run."""

from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.spec.read import read_file
from lab.spec.upgrade.draft import Draft


def upgrade_arc(draft: Draft, path: str) -> None:
    net = draft.block(path)
    if isinstance(file := net.get("arc_file"), str) and not net.get("arc"):
        del net["arc_file"]
        net["arc"] = read_file((draft.folder or Path()) / file, f"{path}.arc_file: {file}")
    if isinstance(net.get("arc"), dict) and "modules" in net["arc"]:
        try:
            net["arc"] = _chain(net["arc"])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise SpecError(
                f"{path}.arc: only a graph that runs its modules one after another can be built. "
                "Write it as a list of layers, or register an nn.Module."
            ) from None


def _chain(arc: dict[str, Any]) -> list[Any]:
    """Follows the graph back from its output."""
    modules, graph = dict(arc["modules"]), arc["graph"]
    name, layers = graph["output"], list[Any]()
    while name != graph["input"]:
        layers[:0] = _layers(modules.pop(name))
        (name,) = graph["modules"][name]
    if modules or set(arc) != {"modules", "graph"}:
        raise ValueError("part of the graph is not on the way to its output")
    return layers


def _layers(module: Any) -> list[Any]:
    if isinstance(module, dict) and list(module) == ["Sequential"]:
        return [layer for inner in module["Sequential"] for layer in _layers(inner)]
    return [module]
