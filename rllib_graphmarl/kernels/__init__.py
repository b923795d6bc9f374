"""Compiled kernels, their equivalents in torch, and the ways to run a function on a GPU.

- `attention`, `gru`, `linear`, `mixer`: differentiable operators on tensors. `dispatch` selects
  their Numba form (`*_cpu`), their Triton form (`*_cuda`) or torch's operators.
- `simd`, `vector_cpu`: vector intrinsics for Numba. `jit`: its compilation with a disk cache.
- `parallel`: simulator kernels for both devices, with `threads`, `pcg64` and `call_graph`.
- `capture`: CUDA graphs. `fusion`: `torch.compile`. `noise`: random numbers for both.
- `arrays`: operations on NumPy arrays and tensors alike.
"""
