"""The base of the multi-agent particle environments."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, override

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.specs import TeamSpec, make_padding_mask
from rllib_graphmarl.envs.canvas import BLUE, GRAY, GREEN, RED, Canvas
from rllib_graphmarl.envs.compiled_env import CompiledEnv
from rllib_graphmarl.envs.hooks import Outcome, ScriptedPolicy, make_constant_policy
from rllib_graphmarl.envs.mpe.physics import NUM_MOVES, ParticleWorld
from rllib_graphmarl.kernels.arrays import Array, copy_array, to_device
from rllib_graphmarl.utils.options import PositiveInt

TeamSize = Annotated[int, Field(ge=1, le=2000)]


class Body(NamedTuple):
    """The physical constants of an agent or a landmark."""

    radius: float
    collides: bool = False
    acceleration: float = 0.0
    """0 for a body that never moves."""
    max_speed: float = np.inf


class _Buffers(NamedTuple):
    """Arrays that are not part of the state."""

    scratch: Array
    state_columns: Array


class ParticleEnv(CompiledEnv):
    """Agents and landmarks on a plane. `position` and `velocity` list the agents first."""

    max_cycles: PositiveInt = 25
    """Steps in an episode."""
    continuous_actions: bool = False
    """Use continuous actions in [0, 1] instead of discrete actions."""

    landmark_range: ClassVar[float] = 1.0

    def create_world(
        self, agents: dict[str, Body], landmarks: Sequence[Body], obs_sizes: Sequence[int]
    ) -> TeamSpec:
        """Allocate the state arrays and return the spec. A subclass calls this from `setup`.

        Args:
            agents: Each agent's body, by agent id.
            landmarks: Each landmark's body.
            obs_sizes: Each agent's observation size, without padding.
        """
        bodies = [*agents.values(), *landmarks]
        self.bodies = np.array(bodies, np.float64)
        self.num_agents = count = len(agents)
        self.position = np.zeros((self.copies, len(bodies), 2))
        self.velocity = np.zeros((self.copies, count, 2))
        self.obs_size = max(obs_sizes)
        state_columns = np.flatnonzero(make_padding_mask(obs_sizes, self.obs_size))
        self._buffers = _Buffers(
            self._allocate_array(self.velocity.shape, np.float64),
            to_device(state_columns, self._hook_device),
        )
        boxes = {size: Box(-np.inf, np.inf, (size,)) for size in set(obs_sizes)}
        return TeamSpec(
            agents=list(agents),
            observation_spaces=[boxes[size] for size in obs_sizes],
            action_spaces=[self.make_action_space(NUM_MOVES)] * count,
            state_size=sum(obs_sizes),
            position_size=2,
        )

    def make_action_space(self, size: int) -> Space:
        return Box(0, 1, (size,)) if self.continuous_actions else Discrete(size)

    @abstractmethod
    def get_task(self) -> tuple[Any, ...]:
        """Return the task's own arrays and options, for `ParticleWorld.task`."""

    def get_world(self) -> ParticleWorld:
        arrays = (self.position, self.velocity, self.bodies, self._buffers.scratch)
        return ParticleWorld(*arrays, self.landmark_range, self.get_task())

    def time_limit(self) -> float:
        return self.max_cycles

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        self._outcome = super().advance(actions, running)
        return Outcome(self.compute_rewards())

    def compute_rewards(self) -> np.ndarray:
        """Return the `[num_envs, N]` rewards of this step, which a subclass may change."""
        return self._outcome.reward

    def state(self, obs: Array) -> Array:
        columns = self._buffers.state_columns
        flat_obs = obs[..., : self.obs_size].reshape(self.copies, -1)
        return flat_obs if len(columns) == flat_obs.shape[1] else flat_obs[:, columns]

    def positions(self) -> Array:
        return copy_array(self.position[:, : self.num_agents], np.float32)

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        return {"still": make_constant_policy(0)}

    def draw(self, env_index: int) -> Canvas:
        env, canvas = self.copy_to_host(), Canvas((-1.5, -1.5), (1.5, 1.5))
        colors = [RED if str(agent).startswith("adversary") else BLUE for agent in self.spec.agents]
        colors += [GRAY] * (len(self.bodies) - self.num_agents)
        if hasattr(env, "goal"):
            colors[self.num_agents + env.goal[env_index]] = GREEN
        for center, body, color in zip(env.position[env_index], env.bodies, colors, strict=True):
            canvas.draw_circle(center, body[0], color)
        return canvas
