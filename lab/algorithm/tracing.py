"""Records a function on tensors as a graph whose every tensor is an input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten


def trace(function: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Runs `function`, and records every tensor operation, those of the backward pass included."""
    return make_fx(function, decomposition_table=_CPU_REWRITES if examples[0].is_cpu else {})(*examples)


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
