"""Runs a function eagerly, or replays it as a CUDA graph."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from rllib_graphmarl.kernels.dispatch import can_use_cpu_kernel
from rllib_graphmarl.utils.imports import is_built_in

MAX_GRAPHS = 256
"""Per runner. A function with further input shapes runs eagerly."""
WARM_UP_CALLS = 2
"""Eager calls before a capture. They trace, compile and load the kernels."""
_EAGER_LOCK = RLock()
"""Capture, tracing and the matmul precision are not thread-safe. Replay is."""


class Graph(NamedTuple):
    """A captured call. `replay` reads `inputs` and overwrites `outputs`."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: list[Any]
    output_spec: TreeSpec


class GraphRunner:
    """Runs a function eagerly while its input shapes are new, and as a CUDA graph from then on.

    A captured function must not synchronize with the host, and must change state only by writing
    to existing tensors: its Python code does not run again.

    Args:
        device: The device of the function's tensors.
        capture: False always runs eagerly.
        allow_tf32: Whether float32 matrix products may use TensorFloat-32.
    """

    def __init__(self, device: torch.device, *, capture: bool, allow_tf32: bool) -> None:
        self.device, self._capture, self._allow_tf32 = device, capture, allow_tf32
        self._graphs: dict[Hashable, Graph] = {}
        self._eager_counts: Counter[Hashable] = Counter()
        if device.type == "cuda":
            # No run trains on a high-priority stream, so no other thread's work is captured.
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._pool = torch.cuda.graph_pool_handle()

    def run_function[T](
        self, function: Callable[..., T], inputs: Sequence[np.ndarray | Tensor], key: Hashable
    ) -> T:
        """Return `function(*inputs)`, with the inputs as tensors on the device.

        Args:
            function: Returns tensors and constants, in nested tuples, lists and dicts.
            inputs: The arrays that differ between calls.
            key: Must differ between calls that execute different code on the same shapes.
        """
        tensors = [self._stage_array(x) if isinstance(x, np.ndarray) else x for x in inputs]
        key = (key, *(tensor.shape for tensor in tensors))
        if graph := self._graphs.get(key):
            for target, tensor in zip(graph.inputs, tensors, strict=True):
                target.copy_(tensor, non_blocking=True)
        else:
            copies = [x.to(self.device, non_blocking=True, copy=self._capture) for x in tensors]
            with self._configure_eager_mode():
                if not (graph := self._build_graph(function, copies, key)):
                    result = function(*copies)
                    self._eager_counts.update([key] * self._capture)
                    return result
        graph.replay()
        # The graphs share one memory pool, so the next replay overwrites these outputs.
        distinct = {id(x): x for x in graph.outputs if isinstance(x, Tensor)}
        clones = {address: tensor.clone() for address, tensor in distinct.items()}
        return tree_unflatten([clones.get(id(x), x) for x in graph.outputs], graph.output_spec)

    def capture_call[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the kernels of `function` without running them. Return `replay` and its result."""
        graph, was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Destroying another graph would invalidate the capture.
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return graph.replay, function()
            finally:
                graph.capture_end()
        finally:
            if was_enabled:
                gc.enable()

    def _build_graph(
        self, function: Callable[..., Any], inputs: list[Tensor], key: Hashable
    ) -> Graph | None:
        """Capture the call once it is warm. None: the caller runs it eagerly."""
        is_warm = self._eager_counts[key] >= WARM_UP_CALLS
        if not (self._capture and is_warm and len(self._graphs) < MAX_GRAPHS):
            return None
        try:
            replay, result = self.capture_call(lambda: function(*inputs))
        except RuntimeError as error:  # No kernel has run, so no state has changed.
            logging.getLogger(__name__).warning(f"Continuing without CUDA graphs after: {error}")
            self._capture = False
            return None
        self._graphs[key] = Graph(replay, inputs, *tree_flatten(result))
        return self._graphs[key]

    def _stage_array(self, array: np.ndarray) -> Tensor:
        """Return a host tensor that the device can read without blocking the host."""
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    @contextmanager
    def _configure_eager_mode(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        matmul, caller = torch.backends.cuda.matmul, torch.cuda.current_stream(self.device)
        with _EAGER_LOCK, torch.autograd.set_multithreading_enabled(False):
            previous, matmul.allow_tf32 = matmul.allow_tf32, self._allow_tf32
            self._stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                matmul.allow_tf32 = previous
                caller.wait_stream(self._stream)


def is_accelerator(device: torch.device) -> bool:
    """Return whether `device` runs the operators that avoid host synchronization."""
    return not can_use_cpu_kernel(torch.empty(0, device=device))


def supports_capture(*modules: nn.Module) -> bool:
    """Return whether each submodule is built in, or its own class sets `supports_capture`.

    Python code that counts, anneals or draws from NumPy would silently stop running in a graph.
    """
    classes = {type(submodule) for module in modules for submodule in module.modules()}
    custom_classes = (
        c for c in classes if not (is_built_in(c) or c.__module__.startswith("torch."))
    )
    return all(vars(cls).get("supports_capture") for cls in custom_classes)
