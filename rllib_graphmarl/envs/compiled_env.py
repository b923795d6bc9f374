"""The base of the environments that are compiled for the CPU and for CUDA."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from inspect import isfunction
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np

from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.base import Seed, TeamEnv
from rllib_graphmarl.envs.hooks import Outcome, VectorEnvConfig
from rllib_graphmarl.envs.simulator import Simulator, World
from rllib_graphmarl.kernels.arrays import Array, is_tensor, to_device, to_numpy
from rllib_graphmarl.kernels.pcg64 import pack_states, unpack_states
from rllib_graphmarl.utils.imports import is_built_in

if TYPE_CHECKING:
    import torch


class CompiledEnv(TeamEnv):
    """An environment whose `simulator` steps it in two kernel launches.

    `setup` allocates NumPy attributes, which then move to the device. Kernels keep the generators'
    states in an array, so `rngs` is current only after `get_state`.

    A subclass from outside this package that overrides a method stays on the host. It is stepped
    hook by hook, like any `TeamEnv`, and draws from `rngs`.
    """

    simulator: ClassVar[Simulator]
    obs_dtype: ClassVar[type] = np.float32
    obs_size = 0
    """The size of the `simulator`'s padded observations, which `setup` sets."""
    supports_device = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        names = [name for name in dir(_get_built_in_base(cls)) if not name.startswith("__")]
        members = (getattr(cls, name, None) for name in [*names, "__init__"])
        cls.supports_device = all(is_built_in(m) for m in members if isfunction(m))

    def __init__(self, vector_config: VectorEnvConfig, **options: Any) -> None:
        super().__init__(vector_config, **options)
        self.is_capturable = self._step_device is not None
        self._move_arrays(self._step_device)
        self._shape = (self.copies, len(self.spec.agents))
        zero_actions = self.spec.make_zero_actions(self.copies)
        self._action_shape, self._action_dtype = zero_actions.shape, zero_actions.dtype
        self._num_measures = len(_get_built_in_base(type(self)).measure_names)
        self._rng_states = to_device(self._pack_rngs(), self._step_device)

    @abstractmethod
    def get_world(self) -> World:
        """Return the named tuple of arrays and options that the `simulator`'s functions take."""

    def copy_to_host(self) -> Self:
        """Return a shallow copy whose tensor attributes are NumPy arrays, for reading."""
        env = copy(self)
        env._move_arrays(None)
        return env

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        states = pack_states([rng.bit_generator.state])
        self.simulator.start_kernel.launch((1, 1), states[0], self.get_world(), env_index)
        (rng.bit_generator.state,) = unpack_states(states)

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        reward, (terminated, joined) = np.zeros(self._shape), np.zeros((2, *self._shape), bool)
        states, outputs = self._pack_rngs(), (reward, terminated, joined)
        arguments = (states, self.get_world(), self._convert_actions(actions), running, outputs)
        self.simulator.advance_kernel.launch(self._shape, *arguments)
        self._unpack_rngs(states)
        return Outcome(reward, terminated, joined=joined)

    def observe(self, alive_mask: Array) -> Array:
        obs = self._allocate_array((*self._shape, self.obs_size), self.obs_dtype)
        self.simulator.observe_kernel.launch(
            self._shape, obs, self._get_indexed_world(), alive_mask
        )
        return obs

    @override
    def measures(self, env_index: int) -> Sequence[float]:
        return tuple(self._measure_envs(env_index, 1)[0].tolist())

    @override
    def get_all_measures(self) -> Array:
        if not self.supports_device:
            return super().get_all_measures()
        return self._measure_envs(0, self.copies)

    @override
    def get_state(self) -> dict[str, Any]:
        if self.supports_device:
            self._unpack_rngs(to_numpy(self._rng_states))
        state = super().get_state()
        del state["arrays"]["_rng_states"]
        return state

    @override
    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._rng_states[...] = to_device(self._pack_rngs(), self._step_device)

    def _select_hook_device(self) -> torch.device | None:
        return self._step_device

    def _reset_envs(self, seeds: Sequence[Seed]) -> TimeStep[Array]:
        if not self.supports_device:
            return super()._reset_envs(seeds)
        indices = [env_index for env_index, seed in enumerate(seeds) if seed is not None]
        states = to_numpy(self._rng_states)
        states[indices] = pack_states(np.random.PCG64(seeds[i]).state for i in indices)
        self._rng_states[...], self.ended[:] = to_device(states, self._step_device), True
        actions = to_device(self.spec.make_zero_actions(self.copies), self._step_device)
        return self._launch_step(actions, num_restarts=len(seeds))

    def _step_envs(self, actions: Array, restart: bool) -> TimeStep[Array]:
        if not self.supports_device:
            return super()._step_envs(actions, restart)
        return self._launch_step(actions, num_restarts=self.copies if restart else 0)

    def _launch_step(self, actions: Array, num_restarts: int) -> TimeStep[Array]:
        """Step the running environments, and start the others among the first `num_restarts`."""
        allocate, shape, world = self._allocate_array, self._shape, self.get_world()
        alive_mask, active, is_first = (allocate(shape, bool) for _ in range(3))
        reward, done = allocate(shape, np.float32), allocate(shape[:1], bool)
        self.simulator.step_kernel.launch(
            shape,
            self._rng_states,
            world,
            self._convert_actions(actions),
            (self.active, self.ended, self.clock),
            (alive_mask, active, is_first, reward, done),
            float(self.time_limit()),
            num_restarts,
        )
        obs = self.observe(alive_mask)
        step = self._build_time_step(obs, alive_mask, active, is_first, actions, reward, done)
        # No agent is truncated before its episode ends, so all living agents are senders.
        return self._add_graph(step, alive_mask) if self.vector_config.graph else step

    def _convert_actions(self, actions: Array) -> Array:
        """Return `[num_envs, N, A]` actions, or `[num_envs, N, 1]` if discrete."""
        if actions.shape != self._action_shape:
            raise ValueError(f"actions has shape {actions.shape}, not {self._action_shape}.")
        if self.spec.continuous:
            return actions
        if self._step_device is None:  # One dtype and layout needs only one compilation.
            actions = np.ascontiguousarray(actions, self._action_dtype)
        return actions.reshape(*self._shape, 1)

    def _get_indexed_world(self) -> World:
        """Return the world with current lookup tables, although a subclass may have changed it."""
        world = self.get_world()
        if not self.supports_device:
            self.simulator.index_kernel.launch(self._shape, self.ended, world)
        return world

    def _measure_envs(self, first_index: int, count: int) -> Array:
        measures = self._allocate_array((count, self._num_measures), np.float64)
        if self._num_measures:
            self.simulator.measure_kernel.launch(
                (count, 1), measures, self.get_world(), first_index
            )
        return measures

    def _move_arrays(self, device: torch.device | None) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray) or (self.supports_device and is_tensor(value)):
                vars(self)[name] = to_device(value, device)

    def _pack_rngs(self) -> np.ndarray:
        return pack_states(rng.bit_generator.state for rng in self.rngs)

    def _unpack_rngs(self, states: np.ndarray) -> None:
        for rng, state in zip(self.rngs, unpack_states(states), strict=True):
            rng.bit_generator.state = state


def _get_built_in_base(env_class: type[CompiledEnv]) -> Any:
    return next(base for base in env_class.__mro__ if is_built_in(base))
