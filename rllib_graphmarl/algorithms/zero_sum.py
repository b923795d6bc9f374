"""Detects, in a run's first rollouts, a group that learns from a team reward that is always 0."""

import logging

import numpy as np

from rllib_graphmarl.algorithms.algorithm_config import TeamConfig
from rllib_graphmarl.data.episode_statistics import ZERO_SUM_TOLERANCE
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.kernels.arrays import to_numpy
from rllib_graphmarl.losses.objective import JointObjective
from rllib_graphmarl.utils.errors import UserError

MIN_REWARDED_STEPS, MIN_EPISODES, MAX_STEPS = 20, 10, 100_000


class ZeroSumError(UserError):
    """A mixer or a joint critic would learn from rewards that cancel."""


class ZeroSumCheck:
    """Tests each group with a team reward, until its rewards do not cancel in some step."""

    def __init__(self, spec: MultiAgentSpec) -> None:
        self._spec, self._step_count, self._episode_count = spec, 0, 0
        self._rewarded_steps = {
            group: 0
            for group, config in spec.group_configs.items()
            if _has_team_value(config) or not getattr(config, "individual_rewards", True)
        }

    def check_rollout(self, rollout: Rollout, start_steps: int) -> None:
        """Raise a `ZeroSumError` for a group with a mixer, and log a warning for any other.

        Args:
            rollout: The next rollout.
            start_steps: The run's step count before it. A resumed run is not tested.
        """
        if start_steps != self._step_count or start_steps > MAX_STEPS:
            self._rewarded_steps.clear()
        self._step_count += rollout.num_env_steps
        self._episode_count += len(rollout.episodes)
        for group in list(self._rewarded_steps):
            reward = to_numpy(rollout.steps[group].reward)[1:]
            magnitudes = np.abs(reward).sum(-1)
            count = self._rewarded_steps.pop(group) + int(np.count_nonzero(magnitudes))
            if (np.abs(reward.sum(-1)) > ZERO_SUM_TOLERANCE * magnitudes).any():
                continue
            if count < MIN_REWARDED_STEPS or self._episode_count < MIN_EPISODES:
                self._rewarded_steps[group] = count
            elif _has_team_value(self._spec.group_configs[group]):
                raise ZeroSumError(self._describe_group(group))
            else:
                logging.getLogger(__name__).warning(self._describe_group(group))

    def _describe_group(self, group: str) -> str:
        team, name = self._spec.spec, self._spec.group_configs[group].get_algorithm_name()
        return (
            f"The rewards of the agents in group {group!r} cancel, so the team reward that {name} "
            "learns from is always 0. Put competing agents in separate groups, as with "
            f"groups.{team.agents[team.groups[group][-1]]}.policy=self or groups.NAME.agents, or "
            "use an algorithm with individual rewards, such as ippo or idqn."
        )


def _has_team_value(config: TeamConfig) -> bool:
    has_mixer = getattr(config, "mixer", None) is not None
    return has_mixer or issubclass(config.objective_class, JointObjective)
