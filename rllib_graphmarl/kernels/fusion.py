"""Fuses a function's operators into few GPU kernels, with `torch.compile`.

The function is first traced into a flat graph of operators. Unlike Dynamo on its Python source,
that has no graph breaks, includes the backward pass, and lets equal networks share one compilation.
"""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

MAX_TRACES = 4
"""Per function. With further input shapes it runs unfused."""
COMPILER_OPTIONS: dict[str, Any] = {"deterministic": True}
_compiled_graphs: dict[Hashable, Callable[..., list[Tensor]]] = {}


class Trace(NamedTuple):
    run: Callable[..., list[Tensor]]
    """Maps `state` and the input tensors to the output tensors."""
    state: list[Tensor]
    """The parameters and other tensors that the function refers to."""
    outputs: list[Any]
    """The leaves of the result, with the class `Tensor` in place of each tensor."""
    output_spec: TreeSpec


class FusedFunction[T]:
    """Traces `function` at its first call with given shapes, and compiles it at the second.

    It must satisfy the conditions of `GraphRunner`. Its arguments and result are nested tensors
    and hashable constants, and the result has no gradient.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._traces: dict[Hashable, Trace] = {}

    def __call__(self, *arguments: Any) -> T:
        leaves, spec = tree_flatten(arguments)
        key = tuple(map(_get_signature, leaves))
        # Tracing would take two references to one tensor for the same input.
        inputs = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        if trace := self._traces.get(key):
            with torch.no_grad(), torch.autocast("cuda", enabled=False):
                tensors = trace.run(*(tensor.detach() for tensor in trace.state), *inputs)
            return tree_unflatten(_insert_tensors(trace.outputs, tensors), trace.output_spec)
        if len(self._traces) == MAX_TRACES:
            return self._function(*arguments)
        results = []

        def run_flat(*tensors: Tensor) -> list[Tensor]:
            flat_arguments = _insert_tensors(_remove_tensors(leaves), tensors)
            results.append(self._function(*tree_unflatten(flat_arguments, spec)))
            return [leaf for leaf in tree_flatten(results[0])[0] if isinstance(leaf, Tensor)]

        state = _lift_attributes(module := make_fx(run_flat)(*inputs))
        graph_key = module.code, *map(_get_signature, [*state, *inputs])
        if graph_key not in _compiled_graphs:
            _compiled_graphs[graph_key] = compile_graph(module)
        outputs, output_spec = tree_flatten(results[0])
        trace = Trace(_compiled_graphs[graph_key], state, _remove_tensors(outputs), output_spec)
        self._traces[key] = trace
        return results[0]


def fuse_method(instance: object, name: str) -> None:
    """Replace a method of `instance` by a new `FusedFunction`."""
    vars(instance)[name] = FusedFunction(partial(getattr(type(instance), name), instance))


def compile_graph(module: fx.GraphModule) -> Callable[..., list[Tensor]]:
    """Return `module` as a function that compiles itself at its first call, or loads its cache."""
    run = torch.compile(module.forward, fullgraph=True, dynamic=False, options=COMPILER_OPTIONS)

    def run_graph(*inputs: Tensor) -> list[Tensor]:
        nonlocal run
        try:
            return run(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            logging.getLogger(__name__).warning(f"Continuing without torch_compile after: {error}")
            run = module.forward
            return run(*inputs)

    return run_graph


def _lift_attributes(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that `module` holds into its first inputs, and return them."""
    (graph := module.graph).eliminate_dead_code()
    first_node = next(iter(graph.nodes))
    inputs: dict[str, fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in inputs:
            with graph.inserting_before(first_node):
                inputs[node.target] = graph.placeholder(f"state_{len(inputs)}")
        node.replace_all_uses_with(inputs[node.target])
    for node in graph.find_nodes(op="get_attr"):
        graph.erase_node(node)
    state = [getattr(module, name) for name in inputs]
    for name in inputs:
        delattr(module, name)
    module.recompile()
    return state


def _get_signature(leaf: Any) -> Hashable:
    return (
        (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf
    )


def _remove_tensors(leaves: list[Any]) -> list[Any]:
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _insert_tensors(leaves: list[Any], tensors: Any) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if leaf is Tensor else leaf for leaf in leaves]
