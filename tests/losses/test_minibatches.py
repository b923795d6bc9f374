from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import collect_rollout
from tasks import OneRewardedAction

from rllib_graphmarl.buffers.rollout_buffer import pad_and_concatenate
from rllib_graphmarl.losses.minibatches import iterate_minibatches


@pytest.mark.parametrize("use_gru", [False, True])
@pytest.mark.parametrize("is_shard", [False, True])
def test_minibatches_cover_every_transition_once_per_epoch(use_gru, is_shard):
    rollouts = collect_rollout(OneRewardedAction, 40, 2), collect_rollout(OneRewardedAction, 7)
    batch = pad_and_concatenate(list(rollouts), 47 - 2 * is_shard).to_tensors("cpu")
    batch.is_shard, valid = is_shard, batch.valid_mask
    options = SimpleNamespace(num_epochs=3, minibatch_size=12, max_seq_len=4, use_gru=use_gru)
    columns = torch.arange(valid.numel()).view(valid.shape), batch.now.obs
    minibatches = list(iterate_minibatches(batch, columns, options, np.random.default_rng(0)))
    visits = torch.cat([indices[mask[..., 0]] for _, mask, (indices, _) in minibatches])
    assert valid.sum() == 47
    assert torch.equal(visits.bincount(minlength=valid.numel()), 3 * valid.flatten())
    assert len(minibatches) == 3 * 4
    assert len({mask.shape for _, mask, _ in minibatches}) == 1
    for steps, mask, (_, obs) in minibatches:
        assert torch.equal(steps.obs[mask[..., 0]], obs[mask[..., 0]])
