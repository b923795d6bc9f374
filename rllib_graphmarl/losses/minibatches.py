"""Minibatch epochs over an on-policy batch."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from jaxtyping import Bool
from pydantic import Field
from torch import Tensor, nn

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.kernels.noise import RandomGenerator, sample_uniform
from rllib_graphmarl.utils.options import Options, PositiveInt


class SequenceOptions(Options):
    max_seq_len: Annotated[int, Field(ge=1, le=100_000)] = 16
    """Length of the chunks over which a GRU is unrolled, from its stored hidden state."""


class MinibatchOptions(SequenceOptions):
    num_epochs: PositiveInt = 1
    """Passes over each batch."""
    minibatch_size: PositiveInt | None = 256
    """Environment steps per gradient step. None: the whole batch."""


class Minibatch(NamedTuple):
    """`[L, M]` chunks of an on-policy batch."""

    steps: TimeStep[Tensor]
    valid_mask: Bool[Tensor, "L M 1"]
    """False for padding, and between one episode and the next."""
    columns: tuple[Tensor, ...]
    """The same chunks of the other `[T, B]` tensors."""


def iterate_minibatches(
    batch: Batch[Tensor], columns: Sequence[Tensor], options: Any, rng: RandomGenerator
) -> Iterator[Minibatch]:
    """Yield shuffled minibatches of equal shape that cover every transition once per epoch.

    Args:
        batch: The on-policy batch.
        columns: `[T, B, ...]` tensors to shuffle along with it, such as actions and targets.
        options: The algorithm's config, with `MinibatchOptions`. With `use_gru`, chunks of
            `max_seq_len` steps are shuffled instead of single steps.
        rng: The generator to shuffle with.
    """
    (num_rows, num_windows), device = batch.valid_mask.shape, batch.valid_mask.device
    length = min(options.max_seq_len, num_rows) if options.use_gru else 1
    valid_mask = nn.functional.pad(batch.valid_mask, (0, 0, 0, -num_rows % length))
    is_empty = ~valid_mask.view(-1, length, num_windows).any(1).flatten()
    # Empty chunks are sorted last. `batch.size` bounds the number of the others.
    num_chunks = len(is_empty) if batch.is_shard else min(len(is_empty), batch.size)
    keys = sample_uniform(rng, (options.num_epochs, len(is_empty)), device) + is_empty
    num_minibatches = max(1, round(batch.size / (options.minibatch_size or batch.size)))
    slots = torch.arange(num_chunks + -num_chunks % num_minibatches, device=device)
    slots = slots.view(-1, num_minibatches).T.contiguous()[:, None]
    # Chunks repeat if there are too few: every learner must take as many gradient steps.
    is_used = slots < max(num_chunks, num_minibatches)
    for chunks in keys.argsort()[:, slots % num_chunks]:
        rows = chunks // num_windows * length + torch.arange(length, device=device)[:, None]
        windows = chunks % num_windows
        index = rows.clamp(max=num_rows - 1) * num_windows + windows
        tensors = [_select_rows(tensor, index) for tensor in (*batch.steps, *columns)]
        masks = (valid_mask[rows, windows] & is_used)[..., None]
        for mask, *fields in zip(masks, *tensors, strict=True):
            steps = TimeStep(*fields[: len(batch.steps)])
            yield Minibatch(steps, mask, tuple(fields[len(steps) :]))


def _select_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Index the flattened `[T, B]` axes. On a CPU, this is several times faster than `[]`."""
    rows = tensor.flatten(0, 1).index_select(0, index.flatten())
    return rows.view(*index.shape, *tensor.shape[2:])
