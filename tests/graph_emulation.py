"""Runs the GPU's code path on CPU tensors, with CUDA graphs emulated by recording operators."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rllib_graphmarl.kernels import parallel
from rllib_graphmarl.kernels.capture import GraphRunner
from rllib_graphmarl.kernels.dispatch import enable_cpu_kernels

SYNCHRONIZING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "masked_scatter"),
    *("bincount", "unique_dim", "_unique2", "unique_consecutive", "repeat_interleave"),
}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, this replays operators on the same tensors, and runs no Python code."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, call = func.overloadpacket.__name__, partial(func, *args, **kwargs or {})
        assert name not in SYNCHRONIZING, f"{name} waits for the device."
        assert torch.Tag.nondeterministic_seeded not in func.tags, f"{name} uses a global seed."
        assert not (name == "lift_fresh" and args[0].dim()), "An array is copied from the host."
        if name in ("index", "index_put", "index_put_"):
            masks = [index for index in args[1] if getattr(index, "dtype", None) == torch.bool]
            assert not masks, "Indexing with a mask waits for the device."
        result = call()
        if not func.is_view:
            self.calls.append((call, [] if func._schema.is_mutable else tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for call, outputs in self.calls if self.replay_count > 1 else ():  # Recording ran them.
            for output, result in zip(outputs, tree_leaves(call()), strict=False):
                if output is not None and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


@contextmanager
def emulate_gpu():
    """Yield the list of the graphs that are captured within the context."""
    recordings, launch_on_tensors = [], parallel.launch_on_tensors

    def capture_call(runner, function):
        recordings.append(recording := Recording())

        def record_launch(*arguments):
            recording.calls.append((partial(launch_on_tensors, *arguments), []))
            launch_on_tensors(*arguments)

        with patch.object(parallel, "launch_on_tensors", record_launch), recording:
            return recording.replay, function()

    with enable_cpu_kernels(False), patch.object(GraphRunner, "capture_call", capture_call):
        yield recordings
