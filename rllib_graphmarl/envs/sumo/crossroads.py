"""An unsignalled junction at which every vehicle is an agent."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import radians
from typing import Annotated, override

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.canvas import BLUE, Canvas
from rllib_graphmarl.envs.hooks import Baseline, ScriptedPolicy, make_constant_policy
from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.envs.sumo.sumo_env import SimulationResult, SumoEnv
from rllib_graphmarl.envs.vehicles import (
    NEIGHBOR_FEATURE_SIZE,
    TRIP_MEASURE_NAMES,
    VEHICLE_LENGTH,
    TripStatistics,
    draw_vehicles,
    observe_nearby_vehicles,
)
from rllib_graphmarl.utils.options import PositiveInt

KEEP = 1
"""The other discrete actions are 0, to brake, and 2, to speed up."""
STEP_SECONDS, NUM_SUBSTEPS = 0.5, 2
"""Seconds between decisions, and simulation steps per decision."""
MAX_SPEED, ENTRY_SPEED, ACCELERATION = 12.0, 9.0, 4.0
NUM_OBSERVED_VEHICLES, SENSOR_RANGE = 4, 60.0
OBS_SIZE = 8 + NUM_OBSERVED_VEHICLES * NEIGHBOR_FEATURE_SIZE
JUNCTION_TYPE = "priority"
"""No vehicle yields, but SUMO does not detect collisions at an `unregulated` junction."""
NO_SAFETY_CHECKS = 32
"""SUMO's speed mode that applies `setSpeed` unconditionally, also inside a junction."""


class Crossroads(SumoEnv):
    """Vehicles cross two-lane roads with no signals. One that arrives or crashes is replaced."""

    num_vehicles: Annotated[int, Field(ge=1, le=60)] = 10
    """Number of simultaneous vehicles. The paper has 10, 20 and 40."""
    continuous_actions: bool = False
    """Control the acceleration, instead of brake, keep and speed up."""
    collision_reward: float = -2.0
    """Reward for a crash. The progress rewards of a complete trip sum to 1."""
    max_cycles: PositiveInt = 200
    """Steps in an episode, of half a second each."""

    evaluation_episodes = 20
    communication_radius = 40.0
    measure_names = TRIP_MEASURE_NAMES
    baselines = {"keep going": Baseline(["keep-going"])}

    def setup(self) -> TeamSpec:
        action = Box(-1, 1, (1,)) if self.continuous_actions else Discrete(3)
        return TeamSpec(
            agents=[f"vehicle_{i}" for i in range(self.num_vehicles)],
            observation_spaces=[Box(-np.inf, np.inf, (OBS_SIZE,))] * self.num_vehicles,
            action_spaces=[action] * self.num_vehicles,
            position_size=2,
        )

    def get_simulation_arguments(self) -> tuple[type, *tuple[object, ...]]:
        arguments = (self.num_vehicles, self.continuous_actions, self.collision_reward)
        return CrossroadsSimulation, *arguments

    def time_limit(self) -> float:
        return self.max_cycles

    @override
    def graph(
        self, alive_mask: np.ndarray, senders: np.ndarray, options: GraphOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        on_road = self._stack_field("obs")[..., 0] > 0
        return super().graph(alive_mask & on_road, senders & on_road, options)

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        return {"keep-going": make_constant_policy(0 if self.continuous_actions else KEEP)}

    def draw(self, env_index: int) -> Canvas:
        canvas = tools.draw_network(tools.build_crossroads_network(JUNCTION_TYPE))
        vehicles = self.get_host(env_index).submit_call("get_vehicles")()
        draw_vehicles(canvas, vehicles, [BLUE] * len(vehicles))
        return canvas


class CrossroadsSimulation:
    """The libsumo simulation. An agent observes zeros while its next vehicle waits to enter."""

    def __init__(self, num_agents: int, continuous: bool, collision_reward: float) -> None:
        self.sumo, self.num_agents = tools.import_libsumo(), num_agents
        self.continuous, self.collision_reward = continuous, collision_reward

    def reset(self, seed: int) -> SimulationResult:
        self.close()
        sumo, network = self.sumo, tools.build_crossroads_network(JUNCTION_TYPE)
        collisions = ["--collision.action", "remove", "--collision.check-junctions"]
        collisions += ["--collision.mingap-factor", "0", "--time-to-teleport", "-1"]
        timing = ["--step-length", str(STEP_SECONDS / NUM_SUBSTEPS), "--seed", str(seed)]
        sumo.start(["sumo", "-n", network, *collisions, *timing, *tools.QUIET_ARGUMENTS])
        for index, edges in enumerate(tools.get_crossroads_routes()):
            sumo.route.add(str(index), edges)
        sumo.vehicletype.setSpeedDeviation("DEFAULT_VEHTYPE", 0)
        self.rng, self.id_counter = np.random.default_rng(seed), count()
        self.statistics = TripStatistics()
        self.vehicle_ids, self.on_road_ids = [""] * self.num_agents, set[str]()
        self.turn, self.speed = np.zeros(self.num_agents, int), np.zeros(self.num_agents)
        for agent in range(self.num_agents):
            distance = self.rng.uniform(VEHICLE_LENGTH, 0.5 * tools.ARM_LENGTH)
            self._spawn_vehicle(agent, f"{distance:.1f}")
        self._step_simulation()
        return self._build_result(np.zeros(self.num_agents), np.zeros(self.num_agents, bool))

    def step(self, actions: np.ndarray) -> SimulationResult:
        throttle = actions[:, 0] if self.continuous else actions - KEEP
        on_road = self._get_agents_on_road()
        for agent in on_road:
            speed = self.speed[agent] + throttle[agent] * ACCELERATION * STEP_SECONDS
            self.speed[agent] = min(max(speed, 0), MAX_SPEED)
            self.sumo.vehicle.setSpeed(self.vehicle_ids[agent], self.speed[agent])
        crashed = {key for _ in range(NUM_SUBSTEPS) for key in self._step_simulation()}
        reward, spawned = np.zeros(self.num_agents), np.zeros(self.num_agents, bool)
        reward[on_road] = self.speed[on_road] * STEP_SECONDS / (2 * tools.ARM_LENGTH)
        for agent in on_road:
            vehicle_id = self.vehicle_ids[agent]
            has_left, has_crashed = vehicle_id not in self.on_road_ids, vehicle_id in crashed
            # SUMO lists a crashed vehicle among the arrived ones too.
            spawned[agent], arrived = has_left, has_left and not has_crashed
            self.statistics.record_step(self.speed[agent], crashed=has_crashed, arrived=arrived)
            if has_crashed:
                reward[agent] = self.collision_reward
        for agent, vehicle_id in enumerate(self.vehicle_ids):
            if spawned[agent] or vehicle_id in crashed:
                self._spawn_vehicle(agent, "base")
        return self._build_result(reward, spawned)

    def get_vehicles(self) -> np.ndarray:
        """Return `[V, 4]` x, y, heading and speed of the vehicles on the road."""
        rows = []
        for agent in self._get_agents_on_road():
            vehicle_id = self.vehicle_ids[agent]
            x, y = self.sumo.vehicle.getPosition(vehicle_id)  # Of the front bumper.
            heading = radians(90 - self.sumo.vehicle.getAngle(vehicle_id))
            rows.append((x, y, heading, self.speed[agent]))
        vehicles = np.array(rows).reshape(-1, 4)
        vehicles[:, 0] -= VEHICLE_LENGTH / 2 * np.cos(vehicles[:, 2])
        vehicles[:, 1] -= VEHICLE_LENGTH / 2 * np.sin(vehicles[:, 2])
        return vehicles

    def compute_measures(self) -> Sequence[float]:
        return self.statistics.compute_measures()

    def close(self) -> None:
        if self.sumo.isLoaded():
            self.sumo.close()

    def _get_agents_on_road(self) -> list[int]:
        return [agent for agent, key in enumerate(self.vehicle_ids) if key in self.on_road_ids]

    def _spawn_vehicle(self, agent: int, depart_position: str) -> None:
        route = int(self.rng.integers(len(tools.get_crossroads_routes())))
        self.vehicle_ids[agent] = vehicle_id = str(next(self.id_counter))
        self.turn[agent], self.speed[agent] = route % 3, ENTRY_SPEED
        lane = (0, self.rng.integers(2), 1)[route % 3]
        departure = {"departPos": depart_position, "departSpeed": str(ENTRY_SPEED)}
        self.sumo.vehicle.add(vehicle_id, str(route), departLane=str(lane), **departure)

    def _step_simulation(self) -> Sequence[str]:
        """Run one simulation step, and return the ids of the vehicles that collided."""
        simulation, vehicle = self.sumo.simulation, self.sumo.vehicle
        self.sumo.simulationStep()
        self.on_road_ids = set(vehicle.getIDList())
        for vehicle_id in self.on_road_ids.intersection(simulation.getDepartedIDList()):
            vehicle.setSpeedMode(vehicle_id, NO_SAFETY_CHECKS)
            vehicle.setLaneChangeMode(vehicle_id, 0)
            vehicle.setSpeed(vehicle_id, ENTRY_SPEED)
            self.statistics.num_trips += 1
        return simulation.getCollidingVehiclesIDList()

    def _build_result(self, reward: np.ndarray, spawned: np.ndarray) -> SimulationResult:
        on_road = np.array([key in self.on_road_ids for key in self.vehicle_ids])
        vehicles = self.get_vehicles()
        x, y, heading, speed = vehicles.T
        center = -(x + 1j * y) * np.exp(-1j * heading)
        ego = [np.ones_like(speed), speed, center.real, center.imag, np.abs(np.cos(heading))]
        observers = np.arange(len(vehicles))
        others = observe_nearby_vehicles(vehicles, observers, NUM_OBSERVED_VEHICLES, SENSOR_RANGE)
        obs = np.zeros((self.num_agents, OBS_SIZE), np.float32)
        obs[on_road] = np.column_stack([*ego, np.eye(3)[self.turn[on_road]], others])
        position = np.zeros((self.num_agents, 2), np.float32)
        position[on_road] = vehicles[:, :2]
        mask = on_road[:, None] | ([True] if self.continuous else np.arange(3) == KEEP)
        return SimulationResult(obs, mask, position, reward, spawned)
