"""The Triton kernels. Without a GPU they are compiled, and run by Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from rllib_graphmarl.kernels import attention, operators_cuda
from rllib_graphmarl.models import recurrent

triton = pytest.importorskip("triton")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MAX_SHARED_BYTES = 99 * 1024
"""The limit of consumer GPUs."""


def make_attention_case(agents, views, slots, heads, key, value, dtype=torch.int8):
    """Return a function, its differentiable inputs and its other inputs."""
    neighbors = torch.randint(-agents // 2, agents, (2, agents, views, slots), dtype=dtype)
    neighbors[0, 0] = -1
    packed = torch.randn(2, agents, views, heads, 2 * key + value)
    return partial(attention.compute_attention, key_size=key), [packed], [neighbors]


class GRUParameters(NamedTuple):
    tensors: tuple

    def parameters(self):
        return self.tensors


def run_gru(x, state, *arguments):
    return (recurrent.unroll_gru(GRUParameters(arguments[:4]), x, state, *arguments[4:]),)


def make_gru_case(steps, rows, width, has_resets=True, has_update_mask=False):
    parameters = [p.detach() for p in torch.nn.GRUCell(5, width).parameters()]
    is_first, update_mask = torch.rand(steps, rows) < 0.2, torch.rand(rows, steps).T < 0.7
    masks = [is_first if has_resets else None, update_mask if has_update_mask else None]
    return run_gru, [torch.randn(steps, rows, 5), torch.randn(rows, width), *parameters], masks


def move_case(case, device, dtype=torch.float32):
    function, inputs, constants = case
    inputs = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    return function, inputs, [None if x is None else x.to(device) for x in constants]


def compute_results(function, inputs, constants):
    """Return the outputs, the outputs without autograd, and the gradients."""
    outputs = function(*inputs, *constants)
    loss = sum((output + 0.5).square().sum() for output in outputs)
    with torch.no_grad():
        inference_outputs = function(*inputs, *constants)
    results = *outputs, *inference_outputs, *torch.autograd.grad(loss, inputs)
    return [result.detach() for result in results]


def assert_matches_torch(case, device, tolerance=2e-5):
    expected = compute_results(*move_case(case, "cpu", torch.float64))
    for result, reference in zip(compute_results(*move_case(case, device)), expected, strict=True):
        atol = tolerance * max(reference.abs().max().item(), 1)
        torch.testing.assert_close(result.cpu().double(), reference, atol=atol, rtol=1e-4)


def select_triton_kernels(monkeypatch):
    """Dispatch float32 tensors on any device to the Triton kernels."""
    for module in (attention, recurrent):
        monkeypatch.setattr(module, "can_fuse", lambda x: False)
        monkeypatch.setattr(module, "can_use_cuda_kernel", lambda x: x.dtype == torch.float32)


def check_interpreted_kernels():
    from rllib_graphmarl.kernels import gru_cuda

    torch.manual_seed(0)
    select_triton_kernels(pytest.MonkeyPatch())
    gru_cuda.MAX_SINGLE_ROWS = 2
    for case in (
        make_attention_case(3, 2, 3, 2, 5, 7),
        make_attention_case(3, 1, 2, 1, 0, 20),
        make_attention_case(2, 1, 27, 1, 70, 70),  # Several blocks of slots.
        make_gru_case(4, 2, 13, has_update_mask=True),
        make_gru_case(4, 18, 16),
        make_gru_case(3, 3, 70, has_resets=False, has_update_mask=True),
    ):
        assert_matches_torch(case, "cpu")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the kernels")
def test_interpreted_kernels_match_torch():
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # Read when Triton is imported.
    result = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def _allow_tf32():
    previous, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    yield
    torch.backends.cuda.matmul.allow_tf32 = previous


@pytest.fixture
def compiled_kernels(monkeypatch):
    """Make each launch compile its kernel for sm_90 and append it to a list, without running it."""
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    kernels, run = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *args, **kwargs: kernels.append(run(*args, **kwargs | {"warmup": True})),
    )
    select_triton_kernels(monkeypatch)
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_case",
    [
        partial(make_attention_case, 100, 3, 25, 2, 24, 24),
        partial(make_gru_case, 27, 96, 64, has_update_mask=True),
        partial(make_gru_case, 1, 1536, operators_cuda.MAX_GRU_WIDTH),
    ],
)
@pytest.mark.usefixtures("_allow_tf32")
def test_kernels_compile_within_the_shared_memory_limit(compiled_kernels, make_case):
    function, inputs, constants = move_case(make_case(), "cpu")
    function(*inputs, *constants)[0].sum().backward()
    assert len(compiled_kernels) >= 2
    for kernel in compiled_kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= MAX_SHARED_BYTES


SMALL_CASES = [partial(make_attention_case, 9, 2, 4, 2, 8, 8), partial(make_gru_case, 5, 7, 24)]


@pytest.mark.parametrize("make_case", SMALL_CASES)
def test_operators_trace_forward_and_backward_without_graph_breaks(monkeypatch, make_case):
    select_triton_kernels(monkeypatch)
    function, inputs, constants = move_case(make_case(), "meta")
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
    gradients = compute_results(compiled, inputs, constants)[-len(inputs) :]
    assert [gradient.shape for gradient in gradients] == [x.shape for x in inputs]


@needs_gpu
@pytest.mark.parametrize(
    "arguments",
    [
        (100, 1, 25, 1, 64, 64),
        (128, 3, 9, 1, 24, 24),
        (100, 1, 25, 1, 0, 256),
        (7, 2, 3, 3, 5, 7),
        (200, 1, 200, 2, 32, 32, torch.int32),
        (1000, 1, 25, 8, 16, 16, torch.int16),
    ],
)
def test_cuda_attention_matches_torch(arguments):
    assert_matches_torch(make_attention_case(*arguments), "cuda")


@needs_gpu
@pytest.mark.parametrize(
    "arguments",
    [(27, 96, 64), (1, 1536, 64), (9, 300, 40), (9, 5, 128), (300, 3, 13, False, True)],
)
def test_cuda_gru_matches_torch(arguments):
    assert_matches_torch(make_gru_case(*arguments), "cuda")


@needs_gpu
@pytest.mark.parametrize("width", [64, 100])
@pytest.mark.usefixtures("_allow_tf32")
def test_cuda_gru_with_tf32_approximates_torch(width):
    assert_matches_torch(make_gru_case(9, 300, width), "cuda", tolerance=1e-2)


@needs_gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("make_case", SMALL_CASES)
def test_cuda_graph_replay_repeats_exactly(make_case, is_compiled):
    function, inputs, constants = move_case(make_case(), "cuda")
    if is_compiled:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = compute_results(function, inputs, constants)
    with torch.cuda.graph(graph, stream=stream):
        results = compute_results(function, inputs, constants)
    graph.replay()
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


if __name__ == "__main__":
    check_interpreted_kernels()
