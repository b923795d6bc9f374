"""The base class of environments that step one SUMO simulation per sub-environment."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.hooks import Outcome, VectorEnvConfig
from rllib_graphmarl.envs.sumo.hosting import Host, create_host


class SimulationResult(NamedTuple):
    """What a simulation reports after a reset or a step, with a row for each agent."""

    obs: np.ndarray
    action_mask: np.ndarray
    position: np.ndarray
    reward: np.ndarray
    spawned: np.ndarray
    """True where the agent terminated and respawned in this step."""


class SumoEnv(TeamEnv):
    """A simulation implements `reset`, `step`, `compute_measures` and `close`."""

    restorable = False
    copies_at_once = 1

    def __init__(self, vector_config: VectorEnvConfig, **options: Any) -> None:
        self.hosts: dict[int, Host] = {}
        self.results: list[SimulationResult] = []
        super().__init__(vector_config, **options)

    @abstractmethod
    def get_simulation_arguments(self) -> tuple[type, *tuple[object, ...]]:
        """Return the simulation's class, followed by its constructor's arguments."""

    def get_host(self, env_index: int) -> Host:
        """Create hosts lazily, so that an unused sub-environment starts no process."""
        if env_index not in self.hosts:
            self.hosts[env_index] = create_host(*self.get_simulation_arguments())
        return self.hosts[env_index]

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        result = self.get_host(env_index).submit_call("reset", int(rng.integers(2**31)))()
        self.results = self.results or [result] * self.copies
        self.results[env_index] = result

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        env_indices = np.flatnonzero(running).tolist()
        pending = {i: self.get_host(i).submit_call("step", actions[i]) for i in env_indices}
        for env_index, wait_for_result in pending.items():
            self.results[env_index] = wait_for_result()
        spawned = self._stack_field("spawned")
        return Outcome(self._stack_field("reward"), terminated=spawned, joined=spawned)

    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        return self._stack_field("obs")

    def action_mask(self) -> np.ndarray:
        return self._stack_field("action_mask")

    def positions(self) -> np.ndarray:
        return self._stack_field("position")

    def measures(self, env_index: int) -> Sequence[float]:
        return self.get_host(env_index).submit_call("compute_measures")()

    def close(self) -> None:
        while self.hosts:
            self.hosts.popitem()[1].close()

    def _stack_field(self, field: str) -> np.ndarray:
        return np.array([getattr(result, field) for result in self.results])
