"""The options, spaces and rendering of the driving tasks, which do not depend on the simulator."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, override

import numpy as np
from gymnasium.spaces import Box, Discrete
from pydantic import Field

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.base import TeamEnv
from rllib_graphmarl.envs.canvas import BLUE, GRAY, LIGHT_GRAY, RED, Canvas, Points
from rllib_graphmarl.envs.driving.intersection_lanes import (
    ARM_COUNT,
    LANES,
    LENGTH,
    compute_lane_pose,
)
from rllib_graphmarl.envs.driving.observations import HIGHWAY_OBS_SIZE, INTERSECTION_OBS_SIZE
from rllib_graphmarl.envs.driving.traffic import DrivingOptions
from rllib_graphmarl.envs.driving.vehicle_model import AGENT, CRASHED, LANE_WIDTH, NO_AGENT
from rllib_graphmarl.envs.hooks import Baseline, ScriptedPolicy, make_constant_policy
from rllib_graphmarl.envs.vehicles import TRIP_MEASURE_NAMES, X, draw_vehicles
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.options import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt


class DrivingTask(TeamEnv):
    """Each controlled car has its own reward, and terminates on a crash or on arrival."""

    controlled_vehicles: Annotated[int, Field(ge=1, le=100)] = 4
    """Number of agents."""
    continuous_actions: bool = False
    """Control the acceleration, and on the highway the steering, instead of meta-actions."""
    max_acceleration: PositiveFloat = 3.5
    """Maximum acceleration and deceleration of continuous control, in m/s²."""
    duration: PositiveInt = 40
    """Seconds in an episode."""
    policy_frequency: PositiveInt = 1
    """Decisions per second."""
    simulation_frequency: Annotated[int, Field(ge=2, le=1000)] = 15
    """Simulation steps per second: a multiple of `policy_frequency`."""
    reward_speed_range: tuple[NonNegativeFloat, PositiveFloat] = (10, 25)
    """Speeds in m/s over which the speed reward rises from 0 to `high_speed_reward`."""
    high_speed_reward: float = 0.5
    """Reward per step at the top of `reward_speed_range`."""
    collision_reward: float = -1.0
    """Reward for a crash or for leaving the road. It replaces that step's other rewards."""

    communication_radius = 100.0
    measure_names: ClassVar[Sequence[str]] = TRIP_MEASURE_NAMES
    baselines = {"keep going": Baseline(["keep-going"])}
    meta_actions: ClassVar[Sequence[str]]
    control_size: ClassVar[int]
    obs_size = 0

    @abstractmethod
    def get_vehicle_rows(self, env_index: int) -> np.ndarray:
        """Return a row per vehicle on the road, with `vehicle_model`'s columns up to `CRASHED`."""

    def setup(self) -> TeamSpec:
        if self.simulation_frequency % self.policy_frequency:
            raise UserError("simulation_frequency must be a multiple of policy_frequency.")
        if self.reward_speed_range[0] >= self.reward_speed_range[1]:
            raise UserError("reward_speed_range must be [low, high].")
        count, continuous = self.controlled_vehicles, self.continuous_actions
        num_actions = len(self.meta_actions)
        action = Box(-1, 1, (self.control_size,)) if continuous else Discrete(num_actions)
        return TeamSpec(
            agents=[f"car_{i}" for i in range(count)],
            observation_spaces=[Box(-np.inf, np.inf, (self.obs_size,))] * count,
            action_spaces=[action] * count,
            position_size=2,
        )

    def time_limit(self) -> float:
        return self.duration * self.policy_frequency

    def get_driving_options(self) -> DrivingOptions:
        low, high = self.reward_speed_range
        return DrivingOptions(
            frames_per_step=self.simulation_frequency // self.policy_frequency,
            dt=1 / self.simulation_frequency,
            continuous_actions=self.continuous_actions,
            max_acceleration=self.max_acceleration,
            speed_range=(float(low), float(high)),
            high_speed_reward=self.high_speed_reward,
            collision_reward=self.collision_reward,
        )

    @override
    def scripts(self) -> Mapping[str, ScriptedPolicy]:
        idle = 0 if self.continuous_actions else self.meta_actions.index("IDLE")
        return {"keep-going": make_constant_policy(idle)}


class HighwayTask(DrivingTask):
    """Cars that start together drive fast through slower traffic, without crashing."""

    lanes_count: Annotated[int, Field(ge=1, le=20)] = 4
    """Number of lanes."""
    vehicles_count: Annotated[int, Field(ge=0, le=1000)] = 50
    """Number of uncontrolled vehicles."""
    vehicles_density: PositiveFloat = 1.0
    """Traffic density: the inverse of the relative spacing between vehicles."""
    on_road_reward: float = 0.1
    """Reward per step on the road."""

    measure_names = ("crash_rate", "mean_speed")
    meta_actions = ("LANE_LEFT", "IDLE", "LANE_RIGHT", "FASTER", "SLOWER")
    control_size = 2
    obs_size = HIGHWAY_OBS_SIZE

    def draw(self, env_index: int) -> Canvas:
        vehicles = self.get_vehicle_rows(env_index)
        cars = vehicles[vehicles[:, AGENT] != NO_AGENT]
        x = np.median(cars[cars[:, CRASHED] == cars[:, CRASHED].min(), X])
        canvas = Canvas((x - 80, -LANE_WIDTH * self.lanes_count - 6), (x + 100, 10))
        lanes = [[(x - 80, y), (x + 100, y)] for y in -LANE_WIDTH * np.arange(self.lanes_count)]
        return _draw_road(canvas, lanes, vehicles)


class IntersectionTask(DrivingTask):
    """Cars approach an intersection on different arms, and each crosses to a random exit."""

    controlled_vehicles: Annotated[int, Field(ge=1, le=ARM_COUNT)] = 4
    """Number of agents, one on each arm."""
    initial_vehicle_count: Annotated[int, Field(ge=1, le=100)] = 10
    """Attempts to place other vehicles at the start."""
    spawn_probability: Fraction = 0.6
    """Probability of spawning a vehicle at each step."""
    arrived_reward: float = 1.0
    """Reward on arrival, 25 m beyond the intersection."""

    duration = 20
    simulation_frequency = 5
    reward_speed_range = (0, 9)
    high_speed_reward = 0.1
    collision_reward = -2.0
    meta_actions = ("SLOWER", "IDLE", "FASTER")
    control_size = 1
    obs_size = INTERSECTION_OBS_SIZE

    def draw(self, env_index: int) -> Canvas:
        lanes = [
            [compute_lane_pose(lane, distance)[:2] for distance in np.linspace(0, length, 12)]
            for lane, length in enumerate(LANES[:, LENGTH])
        ]
        return _draw_road(Canvas((-60, -60), (60, 60)), lanes, self.get_vehicle_rows(env_index))


def _draw_road(canvas: Canvas, lanes: Iterable[Points], vehicles: np.ndarray) -> Canvas:
    for center_line in lanes:
        canvas.draw_line(center_line, LIGHT_GRAY, 3.7)
    colors = [RED if v[CRASHED] else GRAY if v[AGENT] == NO_AGENT else BLUE for v in vehicles]
    draw_vehicles(canvas, vehicles[:, :AGENT], colors)
    return canvas
