"""The base class of the environments built on highway-env."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from highway_env.road.road import Road
from highway_env.vehicle.kinematics import Vehicle

from rllib_graphmarl.data.specs import TeamSpec
from rllib_graphmarl.envs.driving.tasks import DrivingTask
from rllib_graphmarl.envs.driving.vehicle_model import NO_AGENT
from rllib_graphmarl.envs.hooks import Outcome
from rllib_graphmarl.envs.vehicles import TripStatistics


class DrivingEnv(DrivingTask):
    """highway-env's reward and termination cover only the first car, so they are not used."""

    restorable = False
    evaluation_episodes = 20
    copies_at_once = 4

    @abstractmethod
    def build_road(self, env_index: int, rng: np.random.Generator) -> tuple[Road, list[Vehicle]]:
        """Return a new road and the controlled cars on it."""

    @abstractmethod
    def apply_control(self, car: Vehicle, action: np.ndarray) -> None:
        """Apply a continuous action."""

    @abstractmethod
    def compute_reward(self, car: Vehicle) -> float:
        """Return the reward for a step in which `car` did not crash."""

    @abstractmethod
    def write_observation(
        self, car: Vehicle, vehicles: np.ndarray, index: int, obs: np.ndarray
    ) -> None:
        """Write the observation of `car`, which is row `index` of the kinematics `vehicles`."""

    def has_arrived(self, car: Vehicle) -> bool:
        return False

    def update_traffic(self, env_index: int) -> None:
        """Spawn and remove uncontrolled vehicles after a step."""

    def setup(self) -> TeamSpec:
        self.roads: dict[int, Road] = {}
        self.cars: dict[int, list[Vehicle]] = {}
        self.statistics: dict[int, TripStatistics] = {}
        return super().setup()

    def start(self, env_index: int, rng: np.random.Generator) -> None:
        self.roads[env_index], self.cars[env_index] = self.build_road(env_index, rng)
        self.statistics[env_index] = TripStatistics(num_trips=self.controlled_vehicles)

    def advance(self, actions: np.ndarray, running: np.ndarray) -> Outcome:
        reward, terminated = np.zeros(self.active.shape), np.zeros(self.active.shape, bool)
        for env_index in np.flatnonzero(running).tolist():
            road, cars = self.roads[env_index], self.cars[env_index]
            active_cars = {i: cars[i] for i in np.flatnonzero(self.active[env_index]).tolist()}
            for i, car in active_cars.items():
                if self.continuous_actions:
                    self.apply_control(car, actions[env_index, i])
                else:
                    car.act(self.meta_actions[actions[env_index, i]])
            for _ in range(self.simulation_frequency // self.policy_frequency):
                road.act()
                road.step(1 / self.simulation_frequency)
            for i, car in active_cars.items():
                car.crashed = crashed = bool(car.crashed or not car.on_road)
                arrived = not crashed and self.has_arrived(car)
                car_reward = self.collision_reward if crashed else self.compute_reward(car)
                reward[env_index, i], terminated[env_index, i] = car_reward, crashed or arrived
                self.statistics[env_index].record_step(car.speed, crashed=crashed, arrived=arrived)
                if arrived:
                    road.vehicles.remove(car)
            self.update_traffic(env_index)
        return Outcome(reward, terminated)

    def observe(self, alive_mask: np.ndarray) -> np.ndarray:
        obs = np.zeros((*alive_mask.shape, self.obs_size), np.float32)
        for env_index, agent in np.argwhere(alive_mask).tolist():
            car, vehicles = self.cars[env_index][agent], self.roads[env_index].vehicles
            index = vehicles.index(car)
            self.write_observation(car, get_kinematics(vehicles), index, obs[env_index, agent])
        return obs

    def positions(self) -> np.ndarray:
        positions = np.zeros((*self.active.shape, 2), np.float32)
        for env_index, cars in self.cars.items():
            positions[env_index] = get_kinematics(cars)[:, :2]
        return positions

    def measures(self, env_index: int) -> Sequence[float]:
        return self.statistics[env_index].compute_measures()

    def get_vehicle_rows(self, env_index: int) -> np.ndarray:
        vehicles, cars = self.roads[env_index].vehicles, self.cars[env_index]
        agents = [cars.index(vehicle) if vehicle in cars else NO_AGENT for vehicle in vehicles]
        return np.column_stack([get_kinematics(vehicles), agents, [v.crashed for v in vehicles]])


def get_kinematics(vehicles: Sequence[Vehicle]) -> np.ndarray:
    """Return `[V, 4]` x, y, heading and speed. highway-env's y axis points down, so flip it."""
    rows = [(v.position[0], -v.position[1], -v.heading, v.speed) for v in vehicles]
    return np.array(rows, float).reshape(-1, 4)
