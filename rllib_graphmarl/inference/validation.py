"""Checks the sizes in `policy.json` against the weights, before memory is allocated for them."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rllib_graphmarl.data.specs import TeamSpec

MAX_DESCRIPTION_BYTES = 2**26
MAX_BLOCKS = 64
MAX_STEP_ELEMENTS = 2**30
"""The maximum size of the observations or action masks of all agents in one time step."""
SPACE_ELEMENT_MARGIN = 2**23
"""Allowance for the spaces of scripted groups, which have no weights."""
TENSOR_MARGIN, TENSOR_ELEMENT_MARGIN = 1000, 2**25
"""Allowances for the tensors that a module creates but does not save."""
SIZED_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}


def check_limit(name: str, size: int, limit: int) -> None:
    """Raise ValueError unless `size`, the value of `name`, is from 0 to `limit`."""
    if not 0 <= size <= limit:
        raise ValueError(f"{name} is {size:,}, and must be from 0 to {limit:,}")


def count_space_elements(space: Mapping[str, Any]) -> int:
    """Return the size of the arrays that `spaces.from_json(space)` would allocate."""
    if space["type"] in ("Tuple", "Dict", "Sequence"):
        parts = dict(space["parts"]).values() if space["type"] == "Dict" else space["parts"]
        return sum(map(count_space_elements, parts))
    return prod(abs(int(length)) for length in space.get("shape", ()))


def check_spec(spec: TeamSpec, weight_count: int) -> None:
    """Raise ValueError if `spec` is too large for a policy with `weight_count` parameters."""
    size = max(*spec.obs_sizes, *spec.action_sizes, spec.position_size)
    check_limit("the size of an agent's spaces", size, weight_count + SPACE_ELEMENT_MARGIN)
    check_limit("the size of a time step", size * len(spec.agents), MAX_STEP_ELEMENTS)


class AllocationLimit(TorchFunctionMode):
    """Raises before the modules built in this context allocate much more than `weights` holds.

    Building on the meta device would import `torch._dynamo`, which takes seconds.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._remaining_tensors = 2 * len(weights) + TENSOR_MARGIN
        element_count = sum(tensor.numel() for tensor in weights.values())
        self._remaining_elements = 2 * element_count + TENSOR_ELEMENT_MARGIN

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in SIZED_FACTORIES:
            shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
            self._remaining_tensors -= 1
            self._remaining_elements -= prod(map(int, shape))
            if min(self._remaining_tensors, self._remaining_elements) < 0:
                raise ValueError(
                    "the dims and options in policy.json need a larger network than the weights "
                    f"hold, at a tensor of shape {tuple(shape)}"
                )
        return func(*args, **kwargs)
