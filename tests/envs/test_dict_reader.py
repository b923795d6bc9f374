"""The conversion of all agents' values in one pass."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten
from pettingzoo import ParallelEnv

from rllib_graphmarl.data.dict_reader import DictReader
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.utils.errors import EnvError

AGENTS = ["a", "b", "c"]


def make_nested_space():
    counts = MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])
    parts = Tuple([Discrete(3, start=-1), counts, MultiBinary([2, 2])])
    return Dict(grid=Box(-1, 1, (2, 3)), scalar=Box(0, 1, ()), parts=parts)


def read_observations(spaces, observations, observed_mask=None):
    observed_mask = (
        np.ones((len(observations), 3), bool) if observed_mask is None else observed_mask
    )
    reader = DictReader(TeamSpec(AGENTS, spaces, [Discrete(2)] * 3))
    return reader.read_observations(observations, [{}] * len(observations), observed_mask)[0]


def test_reader_matches_gymnasium_flatten():
    spaces = [make_nested_space(), Discrete(4), make_nested_space()]
    for seed, space in enumerate(spaces):
        space.seed(seed)
    observations = [{a: s.sample() for a, s in zip(AGENTS, spaces, strict=True)} for _ in range(9)]
    observed_mask = np.random.default_rng(0).random((9, 3)) < 0.7
    obs = read_observations(spaces, observations, observed_mask)
    expected = np.zeros_like(obs)
    for env_index, i in np.argwhere(observed_mask):
        row = flatten(spaces[i], observations[env_index][AGENTS[i]])
        expected[env_index, i, : len(row)] = row
    np.testing.assert_array_equal(obs, expected)


def test_reader_accepts_unequal_shapes_of_equal_size():
    obs = read_observations([Box(0, 9, (2,))] * 3, [{"a": [1, 2], "b": [[3], [4]], "c": (5, 6)}])
    assert obs.tolist() == [[[1, 2], [3, 4], [5, 6]]]


@pytest.mark.parametrize(
    ("space", "invalid", "message"),
    [
        (Box(0, 1, (2,)), [0], "has 1 values, not 2"),
        (Box(0, 1, (2,)), ["x", "y"], "does not match its space"),
        (Box(0, 9, (2,), np.uint8), [0, 300], "contains 300"),
        (Discrete(3), 3, "does not match its space: .*3 is out of range"),
        (Discrete(3), -1, "does not match its space: .*-1 is out of range"),
        (Discrete(3, start=2), 1, "does not match its space: .*1 is out of range"),
        (MultiDiscrete([2, 3]), [2, 0], "does not match its space: .*2 is out of range"),
        (MultiDiscrete([2, 3]), [1], "does not match its space"),
        (Discrete(3), 0.5, "does not match its space"),
        (Dict(x=Discrete(3)), {"y": 0}, "does not match its space: KeyError"),
    ],
)
def test_reader_names_agent_with_invalid_observation(space, invalid, message):
    valid = dict.fromkeys(AGENTS, space.sample())
    with pytest.raises(EnvError, match=f"agent 'b' {message}"):
        read_observations([space] * 3, [valid, valid | {"b": invalid}])


class ActionRecorder(ParallelEnv):
    possible_agents = agents = AGENTS

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Box(0, 10 if agent == "b" else 2, (1,))

    def reset(self, seed=None, options=None):
        return dict.fromkeys(AGENTS, 0), {}

    def step(self, actions):
        self.actions = [(agent, action.item()) for agent, action in actions.items()]
        return dict.fromkeys(AGENTS, 0), {"c": np.ones(1), "a": 2}, {}, {}, {}


def test_adapter_routes_actions_and_rewards_by_agent():
    env = make_team_env(ActionRecorder, {}, VectorEnvConfig(2))
    env.reset([0, 1])
    step = env.step(np.array([[[-1], [0], [1]], [[0.5], [-0.5], [0]]], np.float32))
    assert env.envs[0].actions == [("a", 0), ("b", 5), ("c", 2)]
    assert env.envs[1].actions == [("a", 1.5), ("b", 2.5), ("c", 1)]
    assert step.reward.tolist() == [[2, 0, 1]] * 2
