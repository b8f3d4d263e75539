"""Records a function on tensors as a graph whose every tensor is an input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from lab.errors import Untraceable

aten = torch.ops.aten


def trace(function: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Runs `function`, and records every tensor operation, those of the backward pass included."""

    def watched(*values: Tensor) -> list[Tensor]:
        with _TensorsStayTensors():
            return function(*values)

    graph = make_fx(watched, decomposition_table=_CPU_REWRITES if examples[0].is_cpu else {})(*examples)
    for node in graph.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            if torch.Tag.nondeterministic_seeded in node.target.tags:
                raise Untraceable("it draws from torch's generator, and not from self.random")
            if torch.Tag.dynamic_output_shape in node.target.tags and not _indexes_by_number(node):
                raise Untraceable(f"the shape of a result ({node.target.__name__}) depends on a tensor's values")
    return graph


class _TensorsStayTensors(TorchFunctionMode):
    """What leaves for Python, or is kept beside a tensor, would be a constant in the graph."""

    LEAVING = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) == "backward":
            raise Untraceable("it calls backward, and not self.descend")
        if name in self.LEAVING:
            raise Untraceable(f"it turns a tensor into a Python value ({name.strip('_')})")
        return function(*args, **(kwargs or {}))


def _indexes_by_number(node: fx.Node) -> bool:
    indices = [index.meta["val"] for index in node.all_input_nodes[1:] if "val" in index.meta]
    return node.target is aten.index.Tensor and all(index.dtype != torch.bool for index in indices)


def lift_constants(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Makes further inputs of the tensors that the function found for itself, and returns those too.

    The compiler cannot change one input through a view of another, so all views of one storage become one input.
    """
    nodes = graph.graph
    first_operation = next(node for node in nodes.nodes if node.op != "placeholder")
    constants = [(node, getattr(graph, node.target).detach()) for node in nodes.find_nodes(op="get_attr")]
    bases: dict[int, Tensor] = {}
    for _, values in constants:
        if _storage(values) not in bases:
            views = [other for _, other in constants if _storage(other) == _storage(values)]
            bases[_storage(values)] = _whole(views)
    with nodes.inserting_before(first_operation):
        inputs = {key: nodes.placeholder(f"lifted_{index}") for index, key in enumerate(bases)}
    for node, values in constants:
        base, view = bases[_storage(values)], inputs[_storage(values)]
        if (values.shape, values.stride()) != (base.shape, base.stride()):
            with nodes.inserting_before(node):
                view = nodes.call_function(
                    aten.as_strided.default, (view, values.shape, values.stride(), values.storage_offset())
                )
        node.replace_all_uses_with(view)
        nodes.erase_node(node)
    for node in nodes.nodes:
        node.meta.clear()  # facts about the tensors that were traced, which the compiler works out afresh
    return fx.GraphModule({}, nodes), list(bases.values())


def _storage(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


def _whole(views: list[Tensor]) -> Tensor:
    """A tensor over the whole of their storage: one of them, if one is that."""
    size = views[0].untyped_storage().nbytes() // views[0].element_size()
    whole = (view for view in views if view.numel() == size and view.is_contiguous())
    return next(whole, views[0].as_strided((size,), (1,), 0))


def _tanh(x: Tensor) -> Tensor:
    return 2 * torch.sigmoid(2 * x) - 1


def _thin_product(a: Tensor, b: Tensor) -> Tensor:
    if 1 in (*a.shape[1:], b.shape[2]):
        return (a.unsqueeze(3) * b.unsqueeze(1)).sum(2)
    return NotImplemented


def _biased_product(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    product = _thin_product(a, b)
    return bias + (torch.bmm(a, b) if product is NotImplemented else product)


# Vectorised tanh costs three sigmoids. A bias, or a product with a vector, is cheapest fused with its neighbours.
_CPU_REWRITES: dict[torch._ops.OpOverload, Callable[..., Tensor]] = {
    aten.tanh.default: _tanh,
    aten.tanh_.default: lambda x: x.copy_(_tanh(x)),
    aten.bmm.default: _thin_product,
    aten.baddbmm.default: _biased_product,
}
