from copy import deepcopy
from math import inf, log, nan

import numpy as np
import pytest
import torch
from helpers import (
    build_algorithm,
    build_objective,
    compute_first_loss,
    make_config,
    make_transition_batch,
    set_constant_outputs,
)
from torch import tensor

from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.env_runners.sampler import run_sample
from rllib_graphmarl.losses.actor_critic import ActorCritic
from rllib_graphmarl.losses.policy_lag import LaggedBatch, correct_advantages

GROUP = "default_policy"
DIMS = Dims(agents=2, obs=1, actions=2, state=1)


def sample_rollout(algo, num_steps, *, is_lagged=True):
    return run_sample(algo.env_runner, {}, num_steps, inf, [GROUP] * is_lagged).rollout


def compute_lagged_policy_loss(objective, behavior_probs):
    """The learner's policy takes the two actions with probabilities 3/4 and 1/2."""
    set_constant_outputs(objective.actor.networks[0].head, [[0.0, log(3)], [0.0, 0.0]])
    batch = make_transition_batch([1, 0], [1.0, 2.0])
    batch = LaggedBatch(**vars(batch), behavior_log_prob=tensor([[behavior_probs]]).log())
    return compute_first_loss(objective, batch)[1]["policy_loss"]


def test_importance_weights_are_per_agent_and_truncated():
    behavior_log_prob = tensor([0.8, 0.04, nan]).log()
    advantage = correct_advantages(tensor([3.0]), tensor([0.4] * 3).log(), behavior_log_prob)
    assert advantage.tolist() == pytest.approx([1.5, 6, 3])


def test_ppo_weights_advantages_without_clipping_the_lag():
    objective = build_objective("ippo", DIMS, individual_rewards=True, normalize_values=False)
    set_constant_outputs(objective.critic.head, [[1.0], [7.0]], [[4.0], [4.0]])
    # The standardized advantages are 1 and -1, and their weights 1.5 and 0.5.
    loss = compute_lagged_policy_loss(objective, [0.5, 1.0])
    assert loss == pytest.approx(-(1.5 - 0.5) / 2, abs=1e-5)


def test_coma_weights_advantages():
    objective = build_objective("coma", DIMS, all_action_gradient=False, advantage_learning=0)
    objective.critic.compute_all_q_values = lambda _: tensor([[[[4.0, 8.0], [2.0, 6.0]]]])
    # The advantages are 1 and -2, and their weights 1.5 and 0.5.
    loss = compute_lagged_policy_loss(objective, [0.5, 1.0])
    assert loss == pytest.approx(-(1.5 * log(3 / 4) - log(1 / 2)) / 2)


@pytest.mark.parametrize("options", [{}, {"use_gru": True}])
def test_batch_aligns_behavior_log_probs_with_its_actions(options):
    with build_algorithm("ippo", "two-step", quick=True, **options) as algo:
        actor, buffer = algo.env_runner.module[GROUP].actor, algo.buffers[GROUP]
        with torch.no_grad():
            for parameter in actor.parameters():
                parameter.normal_()
        rollouts = [sample_rollout(algo, 8, is_lagged=index > 0) for index in range(3)]
        algo.env_runner.discard_episodes()
        for rollout in [*rollouts, sample_rollout(algo, 8)]:
            buffer.add_rollout(rollout)
            buffer.set_state(deepcopy(buffer.get_state()))
        (batch,) = buffer.iterate_batches()
    batch = batch.split_windows(2)[1].to_tensors(torch.device("cpu"))
    values = actor.networks[0](actor.preprocess_step(batch.steps)).values[:-1]
    expected = actor.get_distribution(values, batch.now.action_mask).log_prob(batch.action)
    is_known = ~batch.behavior_log_prob.isnan() & batch.valid_mask[..., None]
    assert is_known.sum() == 3 * 8 * 2 / 2  # Half of three rollouts of two agents.
    np.testing.assert_allclose(
        batch.behavior_log_prob[is_known], expected[is_known].detach(), atol=1e-4
    )


def test_objective_subclass_does_not_inherit_lag_support():
    config = make_config("mappo", "spread")
    assert config.supports_policy_lag()
    config.objective_class = type("Custom", (ActorCritic,), {})
    assert not config.supports_policy_lag()
