import numpy as np
import pytest
import torch
from helpers import (
    assert_weights_equal,
    build_algorithm,
    build_objective,
    collect_rollout,
    get_weights,
    make_time_step,
)
from tasks import OneRewardedAction

from rllib_graphmarl.buffers.replay_priorities import MIN_TD_ERROR, PrioritizedReplayStorage
from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.losses.q_learning import QLearning
from rllib_graphmarl.losses.td_loss import TD_ERRORS, compute_td_metrics
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ALGORITHMS
from rllib_graphmarl.utils.schedules import TrainingProgress


def compute_frequencies(storage):
    batch = storage.sample(40_000, 1, np.random.default_rng(0))
    return np.bincount(batch.start_index, minlength=len(storage)) / batch.size


def get_priorities(algo):
    return algo.buffers["default_policy"].get_state()["storage"]["arrays"]["priority"]


@pytest.mark.parametrize("restored_capacity", [None, 100, 200])
def test_sampling_is_proportional_to_priorities_from_the_next_rollout_on(restored_capacity):
    storage = PrioritizedReplayStorage(100, "transitions", 1, exponent=0.5)
    steps = collect_rollout(OneRewardedAction, 2)
    storage.add_steps(steps, runner_index=0, start_row=0)
    storage.record_td_errors(np.array([0, 1]), torch.tensor([1.0, 9.0]) - MIN_TD_ERROR)
    if restored_capacity:
        state = storage.get_state()
        storage = PrioritizedReplayStorage(restored_capacity, "transitions", 1, exponent=0.5)
        storage.set_state(state)
    np.testing.assert_allclose(compute_frequencies(storage), [0.5, 0.5, 0], atol=0.01)
    storage.add_steps(steps, runner_index=1, start_row=0)
    # New rows get the maximum, sqrt(9). A rollout's last row has no successor yet.
    np.testing.assert_allclose(compute_frequencies(storage), [0.1, 0.3, 0, 0.3, 0.3, 0], atol=0.01)


def test_importance_weights_follow_the_schedule_and_errors_ignore_masked_agents():
    objective = build_objective("idqn", Dims(2, 1, 2), importance_exponent=[[0, 0.5], [1, 1]])
    steps, priority = make_time_step(torch.zeros(2, 2, 2, 1)), torch.tensor([1.0, 4.0])
    batch = Batch(steps, torch.ones(1, 2, dtype=torch.bool), size=2, priority=priority)
    error, mask = torch.tensor([[[1.0, -3.0], [4.0, 99.0]]]), torch.tensor([[[1, 1], [1, 0]]]) > 0
    for budget_fraction, weight in [(0, 0.5), (1, 0.25)]:
        objective.update_coefficients(TrainingProgress(0, budget_fraction))
        metrics = compute_td_metrics(objective, batch, error, mask)
        assert metrics["td_loss"].item() == pytest.approx((1 + 9 + weight * 16) / 3)
        assert metrics[TD_ERRORS].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qplex", {"replay_mode": "episodes"}),
        ("qtran", {"n_step": 2}),
        ("macddpg", {"use_gru": True, "max_seq_len": 4}),
        ("masac", {}),
    ],
)
def test_prioritized_run_continues_exactly_from_a_checkpoint(name, options, tmp_path):
    options = options | {"quick": True, "prioritize_replay": True}
    with build_algorithm(name, "spread", {"max_cycles": 6}, **options) as algo:
        algo.train()
        algo.save_to_path(tmp_path)
        assert TD_ERRORS not in algo.train()["learners"]["default_policy"]
        expected = get_weights(algo)
        assert len(set(get_priorities(algo))) > 2
        algo.restore_from_path(tmp_path)
        algo.train()
        assert_weights_equal(get_weights(algo), expected)


def test_td_errors_of_an_ensemble_update_their_own_rows():
    options = {"communication": ["mean", "mean"], "lr": 0, "gamma": 0, "advantage_learning": 0}
    options |= {"prioritize_replay": True, "priority_exponent": 1, "scale_rewards": False}
    with build_algorithm("gcrl", "spread", quick=True, **options) as algo:
        for network in algo.learner_group._learner.module["default_policy"].actor.networks:
            for parameter in network.head.parameters():
                parameter.data.zero_()
        algo.train()
        arrays = algo.buffers["default_policy"].get_state()["storage"]["arrays"]
    # With Q-values of 0, the TD error is the reward.
    rows = np.flatnonzero(arrays["priority"] != arrays["sampling_priority"])
    expected = np.abs(arrays["reward"][arrays["next_index"][rows]]).mean(-1) + MIN_TD_ERROR
    assert len(rows) > 10
    np.testing.assert_allclose(arrays["priority"][rows], expected, rtol=1e-5)


@pytest.mark.parametrize("was_prioritized", [False, True])
def test_prioritization_can_change_on_resume(was_prioritized, tmp_path):
    options = {"name": "vdn", "env": OneRewardedAction, "quick": True}
    with build_algorithm(prioritize_replay=was_prioritized, **options) as algo:
        size = algo.train()["learners"]["default_policy"]["replay_size"]
        algo.save_to_path(tmp_path)
    with build_algorithm(prioritize_replay=not was_prioritized, **options) as algo:
        algo.restore_from_path(tmp_path)
        assert algo.train()["learners"]["default_policy"]["replay_size"] > 1.9 * size


def test_objective_without_td_errors_is_rejected(monkeypatch):
    class LossOnly(QLearning):
        def compute_loss(self, member, batch):
            return super().compute_loss(member, batch)._replace(metrics={})

    monkeypatch.setattr(ALGORITHMS.get("vdn"), "objective_class", LossOnly)
    with (
        build_algorithm("vdn", OneRewardedAction, quick=True, prioritize_replay=True) as algo,
        pytest.raises(UserError, match="prioritize_replay=true needs LossOnly to return"),
    ):
        algo.train()
