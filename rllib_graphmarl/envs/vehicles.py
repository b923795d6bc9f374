"""Observations, statistics and rendering shared by the driving environments.

A vehicle is a row of x, y, heading and speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import cos, nan, sin, sqrt

import numpy as np

from rllib_graphmarl.envs.canvas import Canvas
from rllib_graphmarl.kernels.parallel import Kernel

X, Y, HEADING, SPEED = range(4)
NEIGHBOR_FEATURE_SIZE = 8
"""Per nearby vehicle: presence, offset (2), velocity (2), closest approach (time and offset, 3)."""
PREDICTION_HORIZON = 6.0
"""Seconds over which the closest approach is extrapolated."""
VEHICLE_LENGTH, VEHICLE_WIDTH = 5.0, 2.0
TRIP_MEASURE_NAMES = ("crash_rate", "arrival_rate", "mean_speed")


def observe_nearby_vehicles(
    vehicles: np.ndarray, observers: np.ndarray, count: int, sensor_range: float
) -> np.ndarray:
    """Return `[observers, count * NEIGHBOR_FEATURE_SIZE]` features in each observer's frame.

    Vehicles are sorted by their distance at the closest approach, assuming constant velocities.

    Args:
        vehicles: `[V, 4]` kinematics of all vehicles.
        observers: The row indices of the observing vehicles.
        count: The number of vehicles that each observer sees; missing ones are zeros.
        sensor_range: The maximum distance of an observed vehicle, in metres.
    """
    features = np.empty((len(observers), count * NEIGHBOR_FEATURE_SIZE), np.float32)
    _write_observer_rows.launch((len(observers), 1), features, vehicles, observers, sensor_range)
    return features


def write_nearby_vehicles(
    vehicles: np.ndarray, index: int, sensor_range: float, features: np.ndarray
) -> None:
    """Write the `observe_nearby_vehicles` of vehicle `index` to `features`, also in a kernel."""
    ego, size = vehicles[index], NEIGHBOR_FEATURE_SIZE
    ego_cos, ego_sin = cos(ego[HEADING]), sin(ego[HEADING])
    for column in range(len(features)):
        features[column] = 0
    for other in range(len(vehicles)):
        dx, dy = vehicles[other, X] - ego[X], vehicles[other, Y] - ego[Y]
        if other == index or dx * dx + dy * dy > sensor_range * sensor_range:
            continue
        x, y = dx * ego_cos + dy * ego_sin, dy * ego_cos - dx * ego_sin
        heading, speed = vehicles[other, HEADING] - ego[HEADING], vehicles[other, SPEED]
        vx, vy = speed * cos(heading), speed * sin(heading)
        relative_vx = vx - ego[SPEED]
        time = -(x * relative_vx + y * vy) / (relative_vx * relative_vx + vy * vy + 1e-6)
        time = min(max(time, 0.0), PREDICTION_HORIZON)
        values = (1.0, x, y, vx, vy, time, x + relative_vx * time, y + vy * time)
        key, start = _compute_sort_key(values), len(features)
        while start and (
            not features[start - size] or _compute_sort_key(features[start - size :]) > key
        ):
            start -= size
        for column in range(len(features) - 1, start - 1, -1):
            is_shifted = column >= start + size
            features[column] = features[column - size] if is_shifted else values[column - start]


def _compute_sort_key(features: Sequence[float] | np.ndarray) -> float:
    closest_distance = sqrt(features[6] * features[6] + features[7] * features[7])
    return closest_distance + 0.2 * sqrt(features[1] * features[1] + features[2] * features[2])


@Kernel
def _write_observer_rows(
    row: int, features: np.ndarray, vehicles: np.ndarray, observers: np.ndarray, sensor_range: float
) -> None:
    write_nearby_vehicles(vehicles, observers[row], sensor_range, features[row])


@dataclass
class TripStatistics:
    """Counters over the controlled vehicles of one episode."""

    num_trips: int = 0
    num_crashes: int = 0
    num_arrivals: int = 0
    num_steps: int = 0
    speed_sum: float = 0.0

    def record_step(self, speed: float, *, crashed: bool, arrived: bool) -> None:
        self.num_crashes += crashed
        self.num_arrivals += arrived
        self.num_steps += 1
        self.speed_sum += speed

    def compute_measures(self) -> Sequence[float]:
        """Return the values of `TRIP_MEASURE_NAMES`."""
        trips, steps = self.num_trips or nan, self.num_steps or nan
        return self.num_crashes / trips, self.num_arrivals / trips, self.speed_sum / steps


def draw_vehicles(canvas: Canvas, vehicles: np.ndarray, colors: Sequence[str]) -> None:
    for (x, y, heading, _), color in zip(vehicles, colors, strict=True):
        canvas.draw_box((x, y), (VEHICLE_LENGTH, VEHICLE_WIDTH), color, heading)
