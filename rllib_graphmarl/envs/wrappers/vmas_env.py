"""`vmas:SCENARIO`: the scenarios of the VMAS package."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from io import StringIO
from typing import Any, override

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.base import Seed
from rllib_graphmarl.envs.hooks import Outcome
from rllib_graphmarl.envs.wrappers.package_env import PackageEnv
from rllib_graphmarl.kernels.arrays import Array, to_device
from rllib_graphmarl.utils.options import PositiveInt

with redirect_stderr(StringIO()):  # Its dependency `gym` prints a deprecation notice.
    import vmas
    from vmas.scenarios import load as load_scenario
    from vmas.simulator.environment import Environment

SCENARIOS = (*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios)


def get_env_class(task: str) -> type[VmasEnv]:
    """Return the class of `vmas:TASK`."""
    return VmasEnv.bind_task(task, SCENARIOS)


class _Simulator(Environment):
    """Its `step` omits the infos, and the observations, which would be outdated by a reset."""

    def _get_from_scenario(self, get_observations: bool, **flags: Any) -> Any:
        is_step = flags["get_rewards"]
        flags["get_infos"] = False
        return super()._get_from_scenario(get_observations and not is_step, **flags)


class VmasEnv(PackageEnv):
    """A VMAS scenario. `task` is its name, or a subclass of `BaseScenario`.

    VMAS draws for all parallel environments from one random stream, which `reset` seeds.
    """

    package = "vmas"
    restorable = False

    max_steps: PositiveInt = 100
    """The number of steps after which an episode is truncated."""
    continuous_actions: bool = False
    """Whether actions are forces instead of indices."""

    def setup(self) -> TeamSpec:
        self._torch_device = self.device or torch.device("cpu")
        self._seed_simulator(0)
        self._is_seeded = False
        task = type(self).task
        with self._report_invalid_options(), self._enter_simulator(), warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")  # It reports unknown options.
            self.simulator = _Simulator(
                load_scenario(f"{task}.py").Scenario() if isinstance(task, str) else task(),
                self.copies,
                self._torch_device,
                continuous_actions=self.continuous_actions,
                dict_spaces=False,
                terminated_truncated=True,
                **self.package_options,
            )
        return self._build_spec(
            [agent.name for agent in self.simulator.agents],
            list(map(_convert_space, self.simulator.observation_space)),
            list(map(_convert_space, self.simulator.action_space)),
            position_size=self.simulator.world.dim_p,
        )

    def time_limit(self) -> float:
        return self.max_steps

    def advance(self, actions: Array, running: Array) -> Outcome:
        # VMAS rejects padding actions, also in environments that are done.
        actions = actions * running.reshape(-1, *[1] * (actions.ndim - 1))
        dtype = torch.float32 if self.continuous_actions else torch.int64
        agent_actions = [
            torch.as_tensor(action, dtype=dtype)
            for action in self._split_actions(actions, *self._device_scaling)
        ]
        with self._enter_simulator():
            rewards, terminated, _ = self.simulator.step(agent_actions)
        reward = torch.stack([reward.reshape(-1) for reward in rewards], 1)
        return Outcome(to_device(reward, self.device), to_device(terminated[:, None], self.device))

    def observe(self, alive_mask: Array) -> Array:
        env_indices, self.pending_resets = self.pending_resets, []
        if not self._is_seeded:
            entropy = [self.rngs[env_index].integers(2**32) for env_index in env_indices]
            self._seed_simulator(int(np.random.default_rng(entropy).integers(2**32)))
        with self._enter_simulator():
            if len(env_indices) == self.copies or not self._is_seeded:
                self.simulator.reset(return_observations=False)
            else:
                for env_index in env_indices:
                    self.simulator.reset_at(env_index, return_observations=False)
            (observations,) = self.simulator.get_from_scenario(True, False, False, False)
        self._is_seeded = True
        obs = torch.zeros((*alive_mask.shape, max(self.spec.obs_sizes)), device=self._torch_device)
        for i, value in enumerate(observations):
            obs[:, i, : self.spec.obs_sizes[i]] = _flatten_observation(
                self.spec.observation_spaces[i], value
            )
        return to_device(obs, self.device)

    def positions(self) -> Array:
        position = torch.stack([agent.state.pos for agent in self.simulator.agents], 1)
        return to_device(position, self.device)

    @override
    def _reset_envs(self, seeds: Sequence[Seed]) -> TimeStep[Array]:
        self._is_seeded = False
        return super()._reset_envs(seeds)

    @cached_property
    def _device_scaling(self) -> list[Array]:
        return [to_device(array, self.device) for array in self._action_scaling]

    def _seed_simulator(self, seed: int) -> None:
        """Equals `Environment.seed`, except that other users of the generators are unaffected."""
        self.simulator_seed = seed
        self._host_rng_states = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed).get_state(),
            random.Random(seed).getstate(),
        ]
        self._device_rng = torch.Generator(self._torch_device).manual_seed(seed)

    @contextmanager
    def _enter_simulator(self) -> Iterator[None]:
        """Activate this instance's random streams: VMAS shares its own between all instances."""
        self._swap_rng_states()
        try:
            with torch.inference_mode():
                yield
        finally:
            self._swap_rng_states()

    def _swap_rng_states(self) -> None:
        shared = Environment.vmas_random_state
        shared[:], self._host_rng_states = self._host_rng_states, list(shared)
        if self._torch_device.type == "cuda":
            global_state = torch.cuda.get_rng_state(self._torch_device)
            torch.cuda.set_rng_state(self._device_rng.get_state(), self._torch_device)
            self._device_rng.set_state(global_state)


def _convert_space(space: Any) -> Space[Any]:
    """Convert a space of the `gym` package."""
    match type(space).__name__:
        case "Dict":
            return spaces.Dict([(key, _convert_space(part)) for key, part in space.items()])
        case "Discrete":
            return spaces.Discrete(space.n)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
    return spaces.Box(space.low, space.high)


def _flatten_observation(space: Space[Any], value: Any) -> Tensor:
    if isinstance(space, spaces.Dict):
        return torch.cat([_flatten_observation(part, value[key]) for key, part in space.items()], 1)
    return value.reshape(len(value), -1)
