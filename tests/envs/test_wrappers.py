import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from helpers import collect_rollout
from pettingzoo.utils.conversions import aec_to_parallel_wrapper, parallel_to_aec_wrapper
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from tasks import Task

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig


class CountingEnv(Task):
    """Observes the timestep, and is truncated after 3 steps."""

    possible_agents = ["a", "b", "c"]
    length, truncates, render_mode = 3, True, None
    metadata = {"is_parallelizable": True}

    def observe(self, agent):
        return np.float32([self.time])

    def state(self):
        return np.float32([self.time for _ in self.agents])


class RewardWrapper(MultiAgentEnv):
    def __init__(self, env, attribute):
        super().__init__()
        self.attribute = attribute
        setattr(self, attribute, env)

    def reset(self, *, seed=None, options=None):
        return getattr(self, self.attribute).reset(seed=seed)

    def step(self, actions):
        observations, rewards, *rest = getattr(self, self.attribute).step(actions)
        return observations, dict.fromkeys(rewards, 7.0), *rest


class RewardSubclass(ParallelPettingZooEnv):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, 7.0), *rest


WRAPPERS = [
    lambda env: RewardWrapper(env, "env"),
    lambda env: RewardWrapper(env, "par_env"),
    RewardSubclass,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_multi_agent_env_wrapper_step_is_not_bypassed(wrap):
    steps = collect_rollout(lambda: wrap(CountingEnv()), 3)
    assert steps.reward[1:, 0].tolist() == [[7, 7, 7]] * 3
    assert steps.state[:, 0, 0].tolist() == [0, 1, 2, 3]


def test_unmodified_rllib_wrapper_keeps_the_parallel_observations():
    assert collect_rollout(lambda: ParallelPettingZooEnv(CountingEnv()), 1).obs.shape[-1] == 1


def convert_to_aec_with_outer_groups(env):
    aec_env = parallel_to_aec_wrapper(env)
    aec_env.groups = vars(env).pop("groups")
    return aec_env


@pytest.mark.parametrize(
    "wrap",
    [
        *WRAPPERS,
        ParallelPettingZooEnv,
        parallel_to_aec_wrapper,
        convert_to_aec_with_outer_groups,
        lambda env: aec_to_parallel_wrapper(parallel_to_aec_wrapper(env)),
    ],
)
def test_wrappers_preserve_groups_and_agent_order(wrap):
    groups = {"left": ["a", "c"], "right": ["b"]}
    spec = make_team_env(lambda: wrap(CountingEnv(groups=groups)), {}, VectorEnvConfig()).spec
    assert (spec.agents, spec.groups) == (["a", "b", "c"], {"left": [0, 2], "right": [1]})


class UnobservedParallelEnv(CountingEnv):
    def get_info(self, agent):
        return {"neighbors": ["b" if agent == "a" else "a"]}

    def step(self, actions):
        observations, *rest, infos = super().step(actions)
        return (observations, *rest, infos) if self.agents else ({}, *rest, {})


class UnobservedMultiAgentEnv(RewardWrapper):
    def __init__(self):
        super().__init__(UnobservedParallelEnv(), "env")

    def step(self, actions):
        observations, rewards, _, _, infos = super().step(actions)
        return observations, rewards, {"__all__": False}, {"__all__": not observations}, infos


class UnobservedTupleEnv(gymnasium.Env):
    observation_space, action_space = Tuple([Box(0, 9, (1,))] * 3), Tuple([Discrete(3)] * 3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (np.zeros(1),) * 3, {"neighbors": [[1], [0], [0]]}

    def step(self, actions):
        self.time += 1
        if self.time == 3:
            return None, 1.0, False, True, {}
        return (np.full(1, self.time),) * 3, 1.0, False, False, {"neighbors": [[1], [0], [0]]}


class UnobservedAECEnv(parallel_to_aec_wrapper):
    def __init__(self, is_parallelizable):
        super().__init__(UnobservedParallelEnv())
        self.metadata = {"is_parallelizable": is_parallelizable}

    def observe(self, agent):
        return self._observations.get(agent)


@pytest.mark.parametrize(
    "env",
    [
        UnobservedParallelEnv,
        UnobservedMultiAgentEnv,
        UnobservedTupleEnv,
        lambda: UnobservedAECEnv(is_parallelizable=True),
        lambda: UnobservedAECEnv(is_parallelizable=False),
    ],
)
def test_truncation_without_final_observation_bootstraps_from_the_previous_one(env):
    steps = collect_rollout(env, 10, graph=GraphOptions()).slice_fields((slice(None), 0))
    final = steps.done.argmax()
    assert steps.alive_mask[final].all()
    assert steps.obs[final, :, 0].tolist() == [2, 2, 2]
    for field in (steps.obs, steps.action_mask, steps.neighbors):
        np.testing.assert_array_equal(field[final], field[final - 1])
