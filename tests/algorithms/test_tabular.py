import numpy as np
import pytest
import torch
from helpers import (
    build_algorithm,
    build_objective,
    collect_rollout,
    make_time_step,
    make_transition_batch,
    train_algorithm,
)
from tasks import Task

from rllib_graphmarl import UserError, load_policy, make_env
from rllib_graphmarl.data.specs import Dims
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy
from rllib_graphmarl.losses.objective import Context
from rllib_graphmarl.models.q_actors import QActor, QNetworkOptions
from rllib_graphmarl.models.table import Table
from rllib_graphmarl.models.trigger import TriggerOptions, compute_reward_gap, is_triggered


def test_tabular_update_matches_hand_computed_values():
    objective = build_objective("tabular-q", Dims(agents=2, obs=1, actions=2))
    (table,), batch = objective.actor.networks, make_transition_batch([1, 0], [1.0, 2.0])
    rows = table.find_rows(batch.steps.obs, add=batch.steps.alive_mask)[:, 0]
    table.values.data[rows[1]] = torch.tensor([[2.0, 6.0], [8.0, 0.0]])
    next(objective.losses(batch, Context(None, lr=0.25)))
    # A quarter of the way from 0 to 1 + 6 / 2, and to 2 + 8 / 2.
    assert table.values[rows[0]].tolist() == [[0, 1], [1.5, 0]]


def test_table_has_one_row_per_agent_and_observation_until_full():
    table, cells = Table(rows=800, actions=1), torch.cartesian_prod(*[torch.arange(20.0)] * 2)
    obs = cells[None, :, None].repeat(1, 1, 2, 1)
    all_agents = torch.ones(1, 400, 2, dtype=torch.bool)
    rows = table.find_rows(obs, add=all_agents)
    assert len(rows.unique()) == 800
    assert torch.equal(table.find_rows(obs, add=~all_agents), rows)
    with pytest.raises(UserError, match="more than 800 different observations"):
        table.find_rows(obs + 0.5, add=all_agents)


def test_triggers_match_hand_computed_values():
    previous_values, values = (
        torch.tensor([-10.0, -10, -10, -10]),
        torch.tensor([-9.0, -11, -12, -11]),
    )
    gap = torch.tensor([0.0, 0, 0, 2])
    # Drops of -1, 1, 2 and 1, against 0.9, 1.1, 1.2 and 0.9.
    drop = is_triggered(
        previous_values, values, gap, TriggerOptions(trigger="drop", trigger_sigma=0.1)
    )
    assert drop.tolist() == [False, False, True, True]
    # Changes of 1, -1, -2 and -1, against -0.9, -1.1, -1.2 and -1.3.
    printed = is_triggered(
        previous_values, values, gap, TriggerOptions(trigger="printed", trigger_sigma=0.1)
    )
    assert printed.tolist() == [True, True, False, True]


def test_reward_gap_matches_hand_computed_values():
    neighbors = [[[[1, 2], [0, -1], [-1, -1]]]]
    step = make_time_step(torch.zeros(1, 1, 3, 1), neighbors=neighbors, reward=[[[1.0, 2.0, 6.0]]])
    assert compute_reward_gap(step).flatten().tolist() == [3, 1, 0]


class StepCounter(Task):
    """The observation counts the steps, but repeats the value 2."""

    length = 6
    possible_agents = ["a"]

    def observe(self, agent):
        return np.array([[0, 1, 2, 2, 3, 4, 5][self.time]], np.float32)


def test_action_repeats_until_value_drops_or_observation_is_unchanged():
    options = QNetworkOptions(trigger="drop", trigger_sigma=0.1, normalize_observations=False)
    actor = QActor(Dims(1, obs=1, actions=3), options)
    values = torch.tensor(
        [[5.0, 0, 0], [5, 9, 0], [4.8, 9, 0], [0, 8.5, 20], [0, 5, 20], [0, 0, 0]]
    )
    actor.networks[0].trunk.encoder.forward = lambda obs: obs
    actor.networks[0].head.forward = lambda obs: values[obs[..., 0].long()]
    policy = ActorRolloutPolicy(actor)
    assert collect_rollout(StepCounter, 6, policy=policy).action[1:, 0, 0].tolist() == [
        0,
        0,
        0,
        1,
        1,
        2,
    ]


def test_event_q_completes_a_formation_with_fewer_decisions_and_loads(tmp_path):
    with train_algorithm("event-q", "formation", 25_000, {"size": 8, "num_agents": 2}) as algo:
        fraction_saved = algo.train()["env_runners"]["default_policy"]["decisions_saved"]
        evaluation = algo.evaluate()["env_runners"]
        algo.save_policy(tmp_path)
    assert evaluation["measures"]["completed"] == 1
    assert fraction_saved > 0.3
    policy, env = load_policy(tmp_path), make_env("formation", size=8, num_agents=2)
    (observations, infos), total = env.reset(), 0
    while env.agents:
        observations, rewards, _, _, infos = env.step(policy.act(observations, infos))
        total += sum(rewards.values())
    assert total == pytest.approx(evaluation["team_return_mean"])


@pytest.mark.parametrize("name", ["qmix", "pqn-vdn", "gcrl-eda"])
def test_deep_q_algorithms_support_trigger(name):
    with build_algorithm(name, "spread", quick=True, trigger="drop", trigger_sigma=0.5) as algo:
        assert 0 < algo.train()["env_runners"]["default_policy"]["decisions_saved"] < 1


def test_target_bootstraps_from_repeated_action():
    objective = build_objective("event-q", Dims(agents=2, obs=1, actions=2))
    (table,), batch = objective.actor.networks, make_transition_batch([0, 0], [0.0, 0.0])
    rows = table.find_rows(batch.steps.obs, add=batch.steps.alive_mask)[:, 0]
    # The repeated action gains value for the first agent, and loses it for the second.
    table.values.data[rows[1]] = torch.tensor([[2.0, 6.0], [-2.0, 6.0]])
    next(objective.losses(batch, Context(None, lr=1.0)))
    assert table.values[rows[0], 0].tolist() == [2 / 2, 6 / 2]
