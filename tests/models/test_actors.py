import numpy as np
import pytest
import torch
from helpers import collect_rollout, make_time_step, set_constant_outputs
from tasks import Task, VariableTeam

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy
from rllib_graphmarl.models.q_actors import QActor, QNetworkOptions


class VariableLength(VariableTeam):
    """Each episode has a random length."""

    def begin(self):
        self.lives = self.lives | {"stays": [(0, int(self.rng.integers(6, 12)))]}
        super().begin()


def test_ensemble_selects_the_highest_valid_q_value():
    actor = QActor(Dims(2, obs=1, actions=3), QNetworkOptions(communication=["mean", "mean"]))
    set_constant_outputs(actor.networks[0].head, [[5.0, 0.0, 0.0], [0.0, 2.0, 0.0]])
    set_constant_outputs(actor.networks[1].head, [[0.0, 4.0, 4.5], [9.0, 1.0, 3.0]])
    step = make_time_step(
        torch.zeros(1, 1, 2, 1), action_mask=[[[[True] * 3, [False, True, True]]]]
    )
    output = actor.compute_actions(step.slice_fields(0).map_fields(torch.Tensor.numpy))
    assert output.action.tolist() == [[0, 2]]
    assert output.metrics["decision_share_1"].tolist() == [[False, True]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_parameters": False},
        {"communication": ["multi-head", "cluster"], "observe_last_action": True},
    ],
)
@pytest.mark.parametrize("start", [0, 5])
def test_learner_unroll_matches_env_runner_outputs(options, start):
    actor = QActor(Dims(3, obs=1, actions=3), QNetworkOptions(use_gru=True, **options))
    policy = ActorRolloutPolicy(actor, deterministic=True)
    steps = collect_rollout(VariableLength, 120, num_envs=4, policy=policy, graph=GraphOptions())
    window = steps.slice_fields(slice(start, None)).map_fields(torch.from_numpy)
    outputs = [network(actor.preprocess_step(window)) for network in actor.networks]
    active = window.active[:-1]
    hidden_state = torch.cat([output.hidden_state for output in outputs], dim=-1)
    torch.testing.assert_close(hidden_state[:-1][active], window.hidden_state[1:][active])
    action = actor.select_actions(actor.preprocess_step(window), None)[0]
    assert action[:-1][active].tolist() == window.action[1:][active].tolist()


def test_hidden_state_resets_when_an_agent_respawns():
    actor = QActor(Dims(3, obs=1, actions=3), QNetworkOptions(use_gru=True))
    steps = collect_rollout(VariableTeam, 6, policy=ActorRolloutPolicy(actor))
    respawn_step = steps.slice_fields(4)
    assert respawn_step.is_first[0].tolist() == [False, True, False]
    from_zeros = actor.compute_actions(
        respawn_step._replace(hidden_state=np.zeros_like(respawn_step.hidden_state))
    ).hidden_state
    assert np.isclose(from_zeros, steps.hidden_state[5]).all(-1)[0].tolist() == [False, True, False]


def test_dither_separates_identical_agents_and_is_repeatable():
    def collect_actions(dither):
        options = QNetworkOptions(dither=dither, dither_steps=3, observe_agent_id=False)
        policy = ActorRolloutPolicy(QActor(Dims(2, obs=1, actions=3), options), deterministic=True)
        return collect_rollout(Task, 60, policy=policy, length=30).action[:, 0]

    assert len(np.unique(collect_actions(0)[1:31])) == 1
    dithered = collect_actions(5)
    assert (dithered[1:31, 0] != dithered[1:31, 1]).mean() > 0.3
    assert (np.ptp(dithered[1:31, 0].reshape(10, 3), axis=1) == 0).all()
    np.testing.assert_array_equal(dithered[1:31], dithered[32:62])
