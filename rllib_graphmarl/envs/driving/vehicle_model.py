"""Kernel functions of one vehicle: the kinematic bicycle model, its controllers and IDM.

A vehicle is a float64 row with the columns below. The y axis points up, and angles are
counterclockwise. Parameter values are highway-env's.
"""

import math
from typing import NamedTuple

import numpy as np

from rllib_graphmarl.envs.vehicles import HEADING, SPEED, VEHICLE_LENGTH, X, Y
from rllib_graphmarl.kernels.pcg64 import draw_uniform

AGENT, CRASHED = 4, 5
"""The index of the controlling agent or `NO_AGENT`, and 1 after a crash."""
COS_HEADING, SIN_HEADING, LANE, TARGET_LANE, TARGET_SPEED = range(6, 11)
ACCELERATION, SIN_SLIP = 11, 12
"""The controls. The slip angle is between the heading and the velocity."""
IMPACT_X, IMPACT_Y = 13, 14
"""The displacement that resolves an imminent collision in the next frame."""
IDM_EXPONENT, RANK = 15, 16
"""`RANK` is the vehicle's index in the order of x."""
LANE_CHANGE_TIMER, TURN, THROTTLE = 17, 18, 19
COLUMN_COUNT = 20
NO_AGENT = -1

LANE_WIDTH = 4.0
MAX_SPEED = 40.0
SPEED_GAIN, LATERAL_GAIN, HEADING_GAIN = 1 / 0.6, 1 / 0.6, 1 / 0.2
MAX_SIN_APPROACH = math.sin(math.pi / 4)
"""Bounds the angle at which a vehicle approaches the center of its lane."""
MAX_IDM_ACCELERATION, TIME_HEADWAY = 6.0, 1.5


class IdmParameters(NamedTuple):
    """Of the Intelligent Driver Model (Treiber et al., 2000). `jam_distance` is between centers."""

    jam_distance: float
    acceleration: float
    deceleration: float
    speed_limit: float


def clip_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def wrap_angle(angle: float) -> float:
    """Return the equivalent angle in [-pi, pi]."""
    if abs(angle) <= math.pi:
        return angle
    return angle - math.tau * math.floor(angle / math.tau + 0.5)


def clamp_divisor(value: float) -> float:
    """Return `value`, with a magnitude of at least 0.01."""
    return max(value, 0.01) if value >= 0 else min(value, -0.01)


def draw_between(rng: np.ndarray, low: float, high: float) -> float:
    return low + (high - low) * draw_uniform(rng)


def initialize_vehicle(
    vehicle: np.ndarray, pose: tuple[float, float, float], speed: float, lane: int
) -> None:
    """Write an uncontrolled vehicle at `pose` (x, y, heading) that holds its speed and lane."""
    for column in range(COLUMN_COUNT):
        vehicle[column] = 0
    vehicle[X], vehicle[Y], vehicle[HEADING] = pose
    vehicle[COS_HEADING], vehicle[SIN_HEADING] = math.cos(pose[2]), math.sin(pose[2])
    vehicle[SPEED] = vehicle[TARGET_SPEED] = speed
    vehicle[LANE] = vehicle[TARGET_LANE] = lane
    vehicle[AGENT] = NO_AGENT


def draw_idm_exponent(rng: np.ndarray) -> float:
    return draw_between(rng, 3.5, 4.5)


def compute_sin_slip(steering_angle: float) -> float:
    """Return the sine of the slip angle, for a center of mass midway between the axles."""
    return math.sin(math.atan(math.tan(steering_angle) / 2))


MAX_SIN_SLIP = compute_sin_slip(math.pi / 3)


def steer_to_lane(vehicle: np.ndarray, lateral_offset: float, lane_heading: float) -> None:
    """Set `SIN_SLIP` by proportional control of the lateral offset, and then of the heading."""
    inverse_speed = 1 / clamp_divisor(vehicle[SPEED])
    sin_approach = -LATERAL_GAIN * lateral_offset * inverse_speed
    approach = math.asin(clip_value(sin_approach, -MAX_SIN_APPROACH, MAX_SIN_APPROACH))
    yaw_rate = HEADING_GAIN * wrap_angle(lane_heading + approach - vehicle[HEADING])
    sin_slip = VEHICLE_LENGTH / 2 * yaw_rate * inverse_speed
    vehicle[SIN_SLIP] = clip_value(sin_slip, -MAX_SIN_SLIP, MAX_SIN_SLIP)


def track_target_speed(vehicle: np.ndarray) -> None:
    vehicle[ACCELERATION] = SPEED_GAIN * (vehicle[TARGET_SPEED] - vehicle[SPEED])


def shift_target_speed(
    vehicle: np.ndarray, shift: int, speed_range: tuple[float, float], level_count: int
) -> None:
    """Target the speed level that is `shift` levels from the one nearest to the current speed."""
    low, high = speed_range
    interval, top_level = (high - low) / (level_count - 1), level_count - 1.0
    level = clip_value(math.floor((vehicle[SPEED] - low) / interval + 0.5), 0.0, top_level)
    vehicle[TARGET_SPEED] = low + interval * clip_value(level + shift, 0.0, top_level)


def compute_free_acceleration(vehicle: np.ndarray, exponent: float, idm: IdmParameters) -> float:
    """Return IDM's acceleration on an empty road."""
    target_speed = clip_value(vehicle[TARGET_SPEED], 0.01, idm.speed_limit)
    return idm.acceleration * (1 - math.pow(max(vehicle[SPEED], 0.0) / target_speed, exponent))


def compute_desired_gap(vehicle: np.ndarray, leader: np.ndarray, idm: IdmParameters) -> float:
    alignment = (
        vehicle[COS_HEADING] * leader[COS_HEADING] + vehicle[SIN_HEADING] * leader[SIN_HEADING]
    )
    closing_speed = vehicle[SPEED] - leader[SPEED] * alignment
    braking_time = closing_speed * (0.5 / math.sqrt(idm.acceleration * idm.deceleration))
    return idm.jam_distance + vehicle[SPEED] * (TIME_HEADWAY + braking_time)


def compute_braking(
    vehicle: np.ndarray, leader: np.ndarray, gap: float, idm: IdmParameters
) -> float:
    """Return the deceleration that IDM adds for a `leader` that is `gap` metres ahead."""
    ratio = compute_desired_gap(vehicle, leader, idm) / clamp_divisor(gap)
    return idm.acceleration * ratio * ratio


def apply_idm(vehicle: np.ndarray, braking: float, idm: IdmParameters) -> None:
    """Set `ACCELERATION`, given the result of `compute_braking`."""
    acceleration = compute_free_acceleration(vehicle, vehicle[IDM_EXPONENT], idm) - braking
    vehicle[ACCELERATION] = clip_value(acceleration, -MAX_IDM_ACCELERATION, MAX_IDM_ACCELERATION)


def move_vehicle(vehicle: np.ndarray, dt: float) -> None:
    """Take an Euler step of the kinematic bicycle model (Polack et al., 2017)."""
    speed, cos, sin = vehicle[SPEED], vehicle[COS_HEADING], vehicle[SIN_HEADING]
    if vehicle[CRASHED]:
        vehicle[ACCELERATION], vehicle[SIN_SLIP] = -speed, 0.0
    if speed > MAX_SPEED:
        vehicle[ACCELERATION] = min(vehicle[ACCELERATION], MAX_SPEED - speed)
    sin_slip = vehicle[SIN_SLIP]
    cos_slip = math.sqrt(1 - sin_slip * sin_slip)
    vehicle[X] += speed * (cos * cos_slip - sin * sin_slip) * dt
    vehicle[Y] += speed * (sin * cos_slip + cos * sin_slip) * dt
    vehicle[SPEED] += vehicle[ACCELERATION] * dt
    if vehicle[IMPACT_X] or vehicle[IMPACT_Y]:
        vehicle[X] += vehicle[IMPACT_X]
        vehicle[Y] += vehicle[IMPACT_Y]
        vehicle[CRASHED], vehicle[IMPACT_X], vehicle[IMPACT_Y] = 1.0, 0.0, 0.0
    if sin_slip:
        vehicle[HEADING] = heading = vehicle[HEADING] + speed * sin_slip * (2 / VEHICLE_LENGTH * dt)
        vehicle[COS_HEADING], vehicle[SIN_HEADING] = math.cos(heading), math.sin(heading)


def is_on_lane(distance: float, lateral_offset: float, length: float, margin: float) -> bool:
    """Return True if lane coordinates are within a lane that is widened by `margin` metres."""
    is_within_width = abs(lateral_offset) <= LANE_WIDTH / 2 + margin
    return is_within_width and -VEHICLE_LENGTH <= distance < length + VEHICLE_LENGTH
