"""`jaxmarl:NAME`: the environments of the JaxMARL package."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from io import StringIO
from math import ceil, inf
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.data.time_step import TimeStep
from rllib_graphmarl.envs.base import Seed
from rllib_graphmarl.envs.hooks import Outcome, VectorEnvConfig
from rllib_graphmarl.envs.wrappers.package_env import PackageEnv
from rllib_graphmarl.kernels.arrays import Array, copy_array, to_numpy
from rllib_graphmarl.utils.errors import make_unknown_name_error
from rllib_graphmarl.utils.options import NonNegativeFloat

# Importing JaxMARL initializes JAX, which would reserve 75% of the GPU. It also resets the standard
# streams to `sys.__stdout__` and `sys.__stderr__`, and then prints.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_streams = {name: vars(sys)[name] for name in ("stdout", "stderr", "__stdout__")}
vars(sys)["__stdout__"] = StringIO()
try:
    import jaxmarl
    from jaxmarl.environments import overcooked_layouts
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
finally:
    vars(sys).update(_streams)
# Starting Ray forks only to execute another program, which uses none of JAX's threads.
warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "subprocess")

RESET_FRACTION = 1 / 8
"""The fraction of the environments that one call resets. Few episodes end in the same step."""


def get_env_class(task: str) -> type[JaxMarlEnv]:
    """Return the class of `jaxmarl:TASK`."""
    prefixes = {"mpe": MpeEnv, "overcooked": OvercookedEnv, "hanabi": HanabiEnv}
    base = prefixes.get(task.partition("_")[0].lower(), JaxMarlEnv)
    base = SmaxEnv if task.lower().endswith("smax") else base
    return base.bind_task(task, ["smax", *jaxmarl.registered_envs])


class Observation(NamedTuple):
    """What the hooks return for a state."""

    obs: Array
    action_mask: Array
    state: Array
    position: Array
    measures: Array


class Episode(NamedTuple):
    """The JAX arrays that one environment carries from step to step."""

    key: Array
    length: Array
    state: Any
    observation: Observation


class JaxMarlEnv(PackageEnv):
    """A JaxMARL environment, whose `reset` and `step_env` are vectorized and compiled.

    Methods that take a `state` are traced by JAX, for one environment.
    """

    package = "jaxmarl"

    def __init__(self, vector_config: VectorEnvConfig, **options: Any) -> None:
        if vector_config.device and vector_config.device.type == "cuda" and not _has_cuda():
            message = "JAX has no CUDA support, so it runs on the CPU. Install jax[cuda13]."
            logging.getLogger(__name__).warning(message)
            vector_config = replace(vector_config, device=None)
        super().__init__(vector_config, **options)
        self._reset_batch = jax.jit(self._reset_episodes)
        self._step_batch = jax.jit(jax.vmap(self._step_episode))
        keys = np.random.default_rng().integers(2**32, size=(self.copies, 2), dtype=np.uint32)
        shapes = jax.eval_shape(self._start_episode, keys[0])
        zeros = jax.tree.map(lambda x: np.zeros((self.copies, *x.shape), x.dtype), shapes)
        self.episodes = jax.device_put(zeros._replace(key=keys), self._jax_device)
        self.pending_resets = list(range(self.copies))  # Unused ones need a valid state too.

    def setup(self) -> TeamSpec:
        platform, index = (self.device.type, self.device.index) if self.device else ("cpu", 0)
        self._jax_device = jax.devices(platform)[index or 0]
        with self._report_invalid_options(), jax.default_device(self._jax_device):
            self.simulator = env = self._create_simulator(self.task, dict(self.package_options))
            # Several environments declare a wrong shape or dtype for their observations.
            obs, state = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
            return self._build_spec(
                env.agents,
                [_make_observation_space(obs[agent]) for agent in env.agents],
                [_convert_action_space(env.action_space(agent)) for agent in env.agents],
                state_size=obs["world_state"].size if "world_state" in obs else 0,
                position_size=jax.eval_shape(self._get_positions, state).shape[1],
            )

    def time_limit(self) -> float:
        """SMAX and MPE report their time limit one step after `max_steps`."""
        return getattr(self.simulator, "max_steps", inf) + 1

    def advance(self, actions: Array, running: Array) -> Outcome:
        actions = self._to_jax(copy_array(actions, np.float32))
        self.episodes, outcome = self._step_batch(self.episodes, actions, self._to_jax(running))
        return Outcome(*self._from_jax(outcome))

    def observe(self, alive_mask: Array) -> Array:
        env_indices, self.pending_resets = sorted(set(self.pending_resets)), []
        size = ceil(self.copies * RESET_FRACTION)
        for start in range(0, len(env_indices), size):
            padded_indices = (env_indices[start : start + size] * size)[:size]
            self.episodes = self._reset_batch(self.episodes, np.array(padded_indices, np.int32))
        self._observation = Observation(*self._from_jax(self.episodes.observation))
        return self._observation.obs

    def action_mask(self) -> Array:
        return self._observation.action_mask

    def state(self, obs: Array) -> Array:
        return self._observation.state

    def positions(self) -> Array:
        return self._observation.position

    def measures(self, env_index: int) -> Sequence[float]:
        return self._observation.measures[env_index].tolist()

    @override
    def get_all_measures(self) -> Array:
        return copy_array(self._observation.measures, np.float64)

    @override
    def get_state(self) -> dict[str, Any]:
        leaves = jax.tree.leaves(self.episodes)
        return super().get_state() | {"episodes": [np.array(leaf) for leaf in leaves]}

    @override
    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        episodes = jax.tree.unflatten(jax.tree.structure(self.episodes), state["episodes"])
        self.episodes = jax.device_put(jax.tree.map(np.array, episodes), self._jax_device)
        self.pending_resets = []

    @override
    def _reset_envs(self, seeds: Sequence[Seed]) -> TimeStep[Array]:
        keys = np.array(self.episodes.key)
        for env_index, seed in enumerate(seeds):
            if seed is not None:
                keys[env_index] = np.random.default_rng(seed).integers(2**32, size=2)
        self.episodes = self.episodes._replace(key=jax.device_put(keys, self._jax_device))
        return super()._reset_envs(seeds)

    def _to_jax(self, array: Array) -> Array:
        return jax.dlpack.from_dlpack(array) if self.device else to_numpy(array)

    def _from_jax(self, arrays: Sequence[Array]) -> list[Array]:
        """Return writable copies of `arrays`, made on their device."""
        if not self.device:
            return [np.array(array) for array in arrays]
        import torch

        tensors = [torch.from_dlpack(array).clone() for array in arrays]
        if self.device.type == "cuda":  # JAX may reuse the memory of `arrays` on another stream.
            torch.cuda.current_stream(self.device).synchronize()
        return tensors

    def _start_episode(self, key: Array) -> Episode:
        key, reset_key = jax.random.split(key)
        obs, state = self.simulator.reset(reset_key)
        return Episode(key, jnp.int32(0), state, self._build_observation(obs, state))

    def _reset_episodes(self, episodes: Episode, env_indices: Array) -> Episode:
        started = jax.vmap(self._start_episode)(episodes.key[env_indices])
        return jax.tree.map(lambda old, new: old.at[env_indices].set(new), episodes, started)

    def _step_episode(self, episode: Episode, actions: Array, running: Array) -> tuple[Any, Any]:
        """Return the next `Episode`, and the `[N]` rewards, terminations and truncations."""
        env, (key, step_key) = self.simulator, jax.random.split(episode.key)
        values = self._split_actions(actions[None], *self._action_scaling)
        agent_actions = {
            agent: value.reshape(space.shape).astype(space.dtype)
            for agent, space, value in zip(
                env.agents, map(env.action_space, env.agents), values, strict=True
            )
        }
        obs, state, rewards, dones, info = env.step_env(step_key, episode.state, agent_actions)
        length, is_over = episode.length + 1, dones["__all__"]
        is_done = self._stack_agents(dones).astype(bool) | is_over
        truncated = is_over & self._find_truncated_agents(state, length)
        reward = self._compute_rewards(rewards, info).astype(np.float32)
        key = jnp.where(running, key, episode.key)  # Makes it independent of other environments.
        stepped = Episode(key, length, state, self._build_observation(obs, state))
        # A changed or weak dtype would compile both functions again.
        stepped = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), stepped, episode)
        return stepped, (reward, is_done & ~truncated, is_done & truncated)

    def _build_observation(self, obs: Mapping[str, Array], state: Any) -> Observation:
        spec, action_mask = self.spec, jnp.asarray(self.spec.action_padding_mask)
        if spec.action_layout.is_index:
            with suppress(NotImplementedError):
                action_mask = self._pad_agents(self._get_action_masks(state)).astype(bool)
        return Observation(
            self._pad_agents(obs).astype(spec.obs_dtype),
            action_mask,
            jnp.ravel(obs.get("world_state", jnp.zeros(0))).astype(np.float32),
            self._get_positions(state),
            jnp.array(self._compute_measures(state), np.float32),
        )

    def _stack_agents(self, scalars: Mapping[str, Array]) -> Array:
        return self._pad_agents(scalars)[:, 0]

    def _pad_agents(self, values: Mapping[str, Array]) -> Array:
        """Return the agents' flattened `values` as the zero-padded rows of one array."""
        rows = [jnp.ravel(values[agent]) for agent in self.simulator.agents]
        width = max(map(len, rows))
        return jnp.stack([jnp.pad(row, (0, width - len(row))) for row in rows])

    def _create_simulator(self, name: str, options: dict[str, Any]) -> Any:
        return jaxmarl.make(name, **options)

    def _find_truncated_agents(self, state: Any, length: Array) -> Array:
        """Return `[N]` or a scalar: if the episode ends at `state`, the time limit is the cause."""
        return length >= getattr(self.simulator, "max_steps", inf)

    def _compute_rewards(self, rewards: Mapping[str, Array], info: Mapping[str, Any]) -> Array:
        return self._stack_agents(rewards)

    def _get_action_masks(self, state: Any) -> Mapping[str, Array]:
        return self.simulator.get_avail_actions(state)

    def _get_positions(self, state: Any) -> Array:
        return jnp.zeros((len(self.simulator.agents), 0))

    def _compute_measures(self, state: Any) -> list[Array]:
        return []


class SmaxEnv(JaxMarlEnv):
    """SMAX. The task `smax` is `HeuristicEnemySMAX`, in which the enemy is scripted."""

    measure_names = ("win_rate",)

    map_name: str | None = None
    """A map, such as `2s3z`. None: the options `num_allies` and `num_enemies` apply."""

    def _create_simulator(self, name: str, options: dict[str, Any]) -> Any:
        if self.map_name is not None:
            options["scenario"] = _get_entry("SMAX map", self.map_name, MAP_NAME_TO_SCENARIO)
        return jaxmarl.make("HeuristicEnemySMAX" if name == "smax" else name, **options)

    def _find_truncated_agents(self, state: Any, length: Array) -> Array:
        allies, enemies = self._split_alive_units(state)
        is_alive = _get_battle(state).unit_alive[: len(self.simulator.agents)]
        return is_alive & allies.any() & enemies.any()

    def _get_positions(self, state: Any) -> Array:
        return _get_battle(state).unit_positions[: len(self.simulator.agents)]

    def _compute_measures(self, state: Any) -> list[Array]:
        allies, enemies = self._split_alive_units(state)
        return [allies.any() & ~enemies.any()]

    def _split_alive_units(self, state: Any) -> list[Array]:
        return jnp.split(_get_battle(state).unit_alive, [self.simulator.num_allies])


class OvercookedEnv(JaxMarlEnv):
    """Overcooked or OvercookedV2. The option `layout` takes a name."""

    shaped_reward_weight: NonNegativeFloat = 0.0
    """Adds this multiple of the package's shaped reward, which the reported returns include."""

    def _create_simulator(self, name: str, options: dict[str, Any]) -> Any:
        if name == "overcooked" and isinstance(options.get("layout"), str):
            options["layout"] = _get_entry("layout", options["layout"], overcooked_layouts)
        return jaxmarl.make(name, **options)

    def _compute_rewards(self, rewards: Mapping[str, Array], info: Mapping[str, Any]) -> Array:
        shaped_reward = self._stack_agents(info["shaped_reward"])
        return self._stack_agents(rewards) + self.shaped_reward_weight * shaped_reward


class HanabiEnv(JaxMarlEnv):
    """Hanabi. A step is one turn, in which the other players have only a no-op."""

    def _get_action_masks(self, state: Any) -> Mapping[str, Array]:
        return self.simulator.get_legal_moves(state)


class MpeEnv(JaxMarlEnv):
    """A particle task of JaxMARL."""

    def _get_positions(self, state: Any) -> Array:
        return state.p_pos[: len(self.simulator.agents)]


def _has_cuda() -> bool:
    return jax.default_backend() == "gpu"


def _get_battle(state: Any) -> Any:
    """Return SMAX's state, which is nested if the enemy is scripted."""
    return getattr(state, "state", state)


def _get_entry(kind: str, name: str, entries: Mapping[str, Any]) -> Any:
    if name not in entries:
        raise make_unknown_name_error(kind, name, entries)
    return entries[name]


def _make_observation_space(example: Array) -> spaces.Box:
    if example.dtype == np.uint8:
        return spaces.Box(0, 255, (example.size,), np.uint8)
    return spaces.Box(-inf, inf, (example.size,))


def _convert_action_space(space: Any) -> Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.array(space.num_categories))
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)
