import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Text, Tuple
from helpers import collect_rollout
from tasks import Faulty, Task, VariableTeam

from rllib_graphmarl import UserError
from rllib_graphmarl.buffers.rollout_buffer import pad_and_concatenate
from rllib_graphmarl.data.graph import GraphOptions


class TimeObservingEnv(Task):
    length = 2
    truncates = True

    def observe(self, agent):
        return np.array([self.time], np.float32)

    def state(self):
        return np.array([10 * self.time for _ in self.agents])


def test_final_observation_and_state_are_recorded():
    steps = collect_rollout(TimeObservingEnv, 4).slice_fields((slice(None), 0))
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert steps.state[:, 0].tolist() == [0, 10, 20, 0, 10, 20]
    assert steps.done.tolist() == [False, False, True] * 2


@pytest.mark.parametrize("vanish", [False, True])
def test_masks_and_neighbors_follow_deaths_and_spawns(vanish):
    steps = collect_rollout(VariableTeam, 6, vanish=vanish, graph=GraphOptions())
    transitions = (
        pad_and_concatenate([steps], 6).to_tensors(torch.device("cpu")).get_agent_transitions()
    )
    assert transitions.loss_mask[:, 0].T.int().tolist() == [
        [1] * 6,
        [1, 1, 0, 0, 1, 1],
        [0, 0, 0, 1, 1, 0],
    ]
    assert transitions.reward[:, 0, 1].tolist() == [1, 2, 0, 0, 5, 6]
    assert (transitions.loss_mask & transitions.not_terminated)[:, 0, 1].int().tolist() == [
        1,
        0,
        0,
        0,
        1,
        0,
    ]
    neighbors = [sorted(row[row >= 0]) for row in steps.neighbors[:6, 0, 0]]
    assert neighbors == [[1], [1], [], [2], [1, 2], [1]]


class HeterogeneousEnv(Task):
    possible_agents = [0, ("pair", 1)]

    def observation_space(self, agent):
        return Box(0, 9, (2, 2)) if agent else Dict(n=Discrete(2), t=Tuple([Box(0, 9, (1,))]))

    def action_space(self, agent):
        return MultiDiscrete([2, 3]) if agent else Discrete(2, start=5)

    def observe(self, agent):
        return np.full((2, 2), 7.0) if agent else {"n": 1, "t": (np.array([3.0]),)}


def test_heterogeneous_spaces_are_flattened_and_padded():
    # The environment asserts that actions are unpadded and ids unchanged.
    steps = collect_rollout(HeterogeneousEnv, 100)
    assert steps.obs[0, 0].tolist() == [[0, 1, 3, 0], [7, 7, 7, 7]]
    assert [set(actions) for actions in steps.action[1::2, 0].T.tolist()] == [{0, 1}, set(range(6))]


class InfoMaskEnv(Task):
    mask = (0, 1, 1)

    def get_info(self, agent):
        return {"action_mask": np.array(self.mask, np.int8)}


class ObservationMaskEnv(Task):
    obs_space = Dict(observation=Box(0, 1, (1,)), action_mask=Box(0, 1, (3,), np.int8))

    def observe(self, agent):
        return {"observation": np.ones(1), "action_mask": np.array([0, 1, 1])}


@pytest.mark.parametrize("env", [InfoMaskEnv, ObservationMaskEnv])
def test_action_mask_is_read_from_info_or_observation(env):
    steps = collect_rollout(env, 50)
    assert steps.obs.shape[-1] == 1
    assert set(steps.action[1::2].ravel().tolist()) == {1, 2}


def test_multi_discrete_mask_restricts_each_dimension():
    mask = (np.array([0, 1]), np.array([1, 0, 1]))
    steps = collect_rollout(
        Task, 50, act_space=MultiDiscrete([2, 3]), get_info=lambda _: {"action_mask": mask}
    )
    assert set(steps.action[1::2].ravel().tolist()) == {3, 5}  # (1, 0) and (1, 2)


def test_maximal_box_bounds_give_finite_actions():
    bound = np.finfo(np.float32).max
    # The environment asserts that actions are in the space.
    assert collect_rollout(Task, 20, act_space=Box(-bound, bound, (2,))).reward.any()


class PositionEnv(Task):
    possible_agents = ["a", "b", "c", "d"]

    def get_info(self, agent):
        return {"position": [{"a": 0.0, "b": 3.0, "c": 1.0, "d": 9.0}[agent], 0.0]}


def test_neighbors_are_the_nearest_agents_within_the_radius():
    steps = collect_rollout(PositionEnv, 1, graph=GraphOptions(max_neighbors=2, neighbor_radius=4))
    assert steps.neighbors[0, 0].tolist() == [[2, 1], [2, 0], [0, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Faulty, {"field": "reward"}, "reward of agent 'b' is nan"),
        (Faulty, {"field": "observation"}, "observation of agent 'b' is nan"),
        (InfoMaskEnv, {"mask": (0, 0, 0)}, "'a' must act, but its action mask allows no action"),
        (InfoMaskEnv, {"mask": (1, 1)}, "action mask of agent 'a' has 2 values, not 3"),
        (Task, {"obs_space": Box(0, 1, (2,))}, "observation of agent 'a' has 1 values, not 2"),
        (Task, {"obs_space": Text(3)}, "not supported"),
        (Task, {"groups": {"red": ["a"]}}, "must list each"),
        (
            Task,
            {"get_info": lambda _: {"neighbors": [0]}, "graph": GraphOptions()},
            "Agent 0 is not",
        ),
        (Task, {"act_space": Text(3)}, "not supported"),
        (Task, {"act_space": Tuple([])}, "has 0 actions"),
        (Task, {"obs_space": Sequence(Discrete(2)), "observe": lambda _: [0] * 17}, "length=16"),
        (lambda: {}, {}, "returned dict, not a PettingZoo ParallelEnv"),
    ],
)
def test_invalid_env_raises_a_descriptive_error(env, options, message):
    with pytest.raises(UserError, match=message):
        collect_rollout(env, 20, **options)
