"""The batched environment: parallel instances of one task, stepped together as arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rllib_graphmarl.data.checks import check_step
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.hooks import EnvHooks
from rllib_graphmarl.kernels.arrays import (
    Array,
    allocate_full,
    copy_array,
    is_tensor,
    to_device,
    to_numpy,
)

type Seed = int | np.random.SeedSequence | None


class TeamEnv(EnvHooks):
    """A vectorized multi-agent environment. Its annotated class attributes are its options.

    A subclass implements `setup`, `start`, `advance` and `observe`, and may override the other
    hooks. Callers use `reset` and `step`. A subclass that keeps all episode state in NumPy
    attributes, and samples only from `self.rngs`, is restored from a checkpoint in mid-episode.
    If it sets `supports_device`, its hooks take and return tensors on `self.device` instead.

    In the shapes, N is the number of agents, D the size of the largest flat observation and A the
    number of discrete actions, summed over the components, plus continuous action dimensions.

    Args:
        vector_config: The number of parallel environments, and the fields to compute.
        **options: Values of the subclass's options.

    Attributes:
        copies: The number of parallel environments, `num_envs` in the shapes.
        spec: The result of `setup`, with the user's groups applied.
        rngs: One random generator per environment.
        active: `[num_envs, N]` the agents that act in the next step.
        ended: `[num_envs]` the episode is done.
        clock: `[num_envs]` the number of steps taken in the current episode.
        device: The device of the time steps and of the arrays above. None: they are NumPy arrays.
        is_capturable: `step` never synchronizes with the host, and changes state only in place,
            so a CUDA graph can capture it.
    """

    def reset(self, seeds: Sequence[Seed]) -> TimeStep[Array]:
        """Start an episode in the first `len(seeds)` environments, and mark the others as done.

        Args:
            seeds: One seed per environment to start. None continues its random stream.
        """
        return self._run_hooks(self._reset_envs, seeds)

    def step(self, actions: Array, *, restart: bool = True) -> TimeStep[Array]:
        """Step the environments whose episode is in progress, and return a `[num_envs]` time step.

        Args:
            actions: `[num_envs, N]` action indices, or `[num_envs, N, A]` vectors: one-hot
                components, then continuous values, which are clipped to [-1, 1].
            restart: Whether to reset the environments that were done before this call, as in
                Gymnasium's next-step autoreset. Otherwise they stay done.
        """
        if self._hook_device is not self._step_device:
            actions = to_device(actions, self._hook_device)
        return self._run_hooks(self._step_envs, actions, restart)

    def get_state(self) -> dict[str, Any]:
        """Return NumPy copies of all array and tensor attributes, and the generators' states."""
        arrays = {
            name: to_numpy(value).copy()
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) or (self.supports_device and is_tensor(value))
        }
        return {"arrays": arrays, "rngs": [rng.bit_generator.state for rng in self.rngs]}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the environment. Tensors are overwritten in place.

        Args:
            state: A result of `get_state`, on any device.
        """
        for name, array in state["arrays"].items():
            current = vars(self).get(name)
            if isinstance(current, np.ndarray) or self._hook_device is None:
                vars(self)[name] = array.copy()
            elif current is not None and current.shape == array.shape and current.is_contiguous():
                current.copy_(to_device(array, self._hook_device))
            else:
                vars(self)[name] = to_device(array, self._hook_device)
        for rng, rng_state in zip(self.rngs, state["rngs"], strict=True):
            rng.bit_generator.state = rng_state

    def _run_hooks(self, function: Callable[..., TimeStep[Array]], *arguments: Any) -> Any:
        """Return `function(*arguments)`, as a checked NumPy time step unless there is a device."""
        if self._hook_device is self._step_device:
            step = function(*arguments)
        else:
            with self._expose_tensors():
                step = function(*arguments).map_fields(to_numpy)
        if self._step_device is None:
            check_step(step, self.spec)
        return step

    @contextmanager
    def _expose_tensors(self) -> Iterator[None]:
        """Temporarily convert the NumPy attributes that callers read to tensors, for the hooks."""
        names = ("active", "ended", "clock")
        vars(self).update({n: to_device(vars(self)[n], self._hook_device) for n in names})
        try:
            yield
        finally:
            vars(self).update({n: to_numpy(vars(self)[n]) for n in names})

    def _reset_envs(self, seeds: Sequence[Seed]) -> TimeStep[Array]:
        self.active[:], self.ended[:] = False, True
        for env_index, seed in enumerate(seeds):
            if seed is not None:
                self.rngs[env_index] = np.random.default_rng(seed)
        self._start_envs(list(range(len(seeds))))
        actions = to_device(self.spec.make_zero_actions(self.copies), self._hook_device)
        reward = allocate_full(self.active.shape, 0, np.float32, self._hook_device)
        alive_mask = copy_array(self.active)
        return self._observe_envs(alive_mask, alive_mask, actions, reward)

    def _step_envs(self, actions: Array, restart: bool) -> TimeStep[Array]:
        running, idle_indices = ~self.ended, to_numpy(self.ended).nonzero()[0].tolist()
        reward = self._allocate_array(self.active.shape, np.float32)
        is_first = allocate_full(self.active.shape, False, bool, self._hook_device)
        decoded = self.spec.action_layout.decode_actions(actions)
        outcome = self.advance(decoded, running) if len(idle_indices) < self.copies else None
        self.clock += running
        alive_mask = copy_array(self.active)
        truncated: Any = np.False_
        if outcome is not None:
            reward[...], terminated, truncated, joined = outcome
            if terminated is not np.False_:
                alive_mask &= ~terminated
            if joined is not np.False_:
                is_first |= joined & running[:, None]
                alive_mask |= is_first
        self.active = copy_array(alive_mask) if truncated is np.False_ else alive_mask & ~truncated
        self.ended = ~running | self.is_over() | (self.clock >= self.time_limit())
        self.active[self.ended] = False
        if idle_indices:
            reward[~running] = 0
        if idle_indices and restart:
            self._start_envs(idle_indices)
            is_first[~running] = alive_mask[~running] = self.active[~running]
        return self._observe_envs(alive_mask, is_first, actions, reward)

    def _start_envs(self, indices: list[int]) -> None:
        self.active[indices], self.ended[indices], self.clock[indices] = True, False, 0
        for env_index in indices:
            self.start(env_index, self.rngs[env_index])

    def _observe_envs(
        self, alive_mask: Array, is_first: Array, action: Array, reward: Array
    ) -> TimeStep[Array]:
        obs = self.observe(alive_mask)
        if is_tensor(obs) or np.count_nonzero(alive_mask) < alive_mask.size:
            obs[~alive_mask] = 0
        active, done = copy_array(self.active), copy_array(self.ended)
        step = self._build_time_step(obs, alive_mask, active, is_first, action, reward, done)
        return self._add_graph(step, step.senders) if self.vector_config.graph else step

    def _build_time_step(
        self,
        obs: Array,
        alive_mask: Array,
        active: Array,
        is_first: Array,
        action: Array,
        reward: Array,
        done: Array,
    ) -> TimeStep[Array]:
        _, neighbors, empty, state = self._constants
        action_mask = self.action_mask()
        if self.vector_config.state and self.spec.state_size:
            state = self.state(obs)
        fields = (obs, alive_mask, active, is_first, action_mask, neighbors, empty, state)
        return TimeStep(*fields, action, reward, done, hidden_state=empty)

    def _add_graph(self, step: TimeStep[Array], senders: Array) -> TimeStep[Array]:
        assert self.vector_config.graph
        neighbors, position = self.graph(step.alive_mask, senders, self.vector_config.graph)
        return step._replace(neighbors=neighbors, position=position)
