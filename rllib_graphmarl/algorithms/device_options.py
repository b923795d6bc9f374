"""Options of the device that a run trains on."""

from typing import Literal

import torch

from rllib_graphmarl.kernels.capture import GraphRunner
from rllib_graphmarl.utils.options import Options


class DeviceOptions(Options):
    """Options of the device. All but `device` apply only to a GPU."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto`: on the CPU, unless `num_gpus_per_learner` is set."""
    precision: Literal["float32", "tf32", "bfloat16"] = "tf32"
    """Of matrix products. `bfloat16` is mixed precision in updates; weights stay in float32."""
    cuda_graphs: bool = True
    """Replay rollouts and updates as CUDA graphs, which removes Python's overhead."""
    torch_compile: bool | None = None
    """Fuse kernels with `torch.compile`, which takes up to a minute. None: in long runs."""

    def build_graph_runner(self, device: torch.device, *, is_static: bool) -> GraphRunner:
        """Return a runner that captures its function if that `is_static`."""
        allow_tf32 = self.precision != "float32"
        return GraphRunner(device, capture=is_static and self.cuda_graphs, allow_tf32=allow_tf32)
