"""The batched driving simulators, against highway-env and against values worked out by hand."""

import math

import numpy as np
import pytest

from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.driving.collisions import compute_contact
from rllib_graphmarl.envs.driving.highway_kernels import IDM
from rllib_graphmarl.envs.driving.vehicle_model import (
    ACCELERATION,
    COLUMN_COUNT,
    IDM_EXPONENT,
    TARGET_SPEED,
    apply_idm,
    compute_braking,
    initialize_vehicle,
)
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.vehicles import observe_nearby_vehicles

IDLE = 1
DENSE_HIGHWAY = {"vehicles_count": 10, "vehicles_density": 1.5, "lanes_count": 3, "duration": 10}


def run_episode(env, seed, driver):
    """Yield each time step, and the vehicles at that step."""
    step, rng = env.reset([seed]), np.random.default_rng(seed)
    yield step, env.get_vehicle_rows(0)[:, :6].copy()
    while not step.done[0]:
        if env.spec.continuous:
            actions = rng.uniform(-0.3, 1.2, step.action.shape) * 0.3 ** np.arange(env.control_size)
        elif driver == "random":
            actions = rng.integers(len(env.meta_actions), size=step.action.shape)
        else:
            actions = np.full(step.action.shape, IDLE)
        step = env.step(actions.astype(step.action.dtype))
        yield step, env.get_vehicle_rows(0)[:, :6].copy()


def build_env(name, **options):
    return make_team_env(name, options, VectorEnvConfig(graph=GraphOptions()))


def make_vehicle(x, y=0.0, heading=0.0, speed=0.0):
    vehicle = np.empty(COLUMN_COUNT)
    initialize_vehicle(vehicle, (x, y, heading), speed, 0)
    return vehicle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "driver", "seed"),
    [
        ("highway", {"duration": 2}, "random", 0),
        ("highway", DENSE_HIGHWAY, "random", 1),
        ("highway", DENSE_HIGHWAY | {"simulation_frequency": 5}, "keep-going", 2),
        (
            "highway",
            DENSE_HIGHWAY
            | {"continuous_actions": True, "simulation_frequency": 6, "policy_frequency": 2},
            "random",
            3,
        ),
        ("intersection", {}, "keep-going", 0),
        ("intersection", {"simulation_frequency": 9, "controlled_vehicles": 2}, "keep-going", 1),
        ("intersection", {}, "random", 6),
        ("intersection", {"continuous_actions": True}, "random", 2),
    ],
)
def test_seeded_episode_matches_highway_env(name, options, driver, seed):
    """Below 2 m/s, steering amplifies rounding errors. No agent stays that slow in these cases."""
    env, reference = build_env(f"{name}-batched", **options), build_env(name, **options)
    episodes = run_episode(env, seed, driver), run_episode(reference, seed, driver)
    for (step, vehicles), (expected_step, expected_vehicles) in zip(*episodes, strict=True):
        error = vehicles - expected_vehicles
        error[:, 2] = np.sin(error[:, 2] / 2) * 2  # Headings may differ by whole turns.
        np.testing.assert_allclose(error, 0, atol=1e-4)
        for field, expected_field in zip(step, expected_step, strict=True):
            np.testing.assert_allclose(field, expected_field, atol=1e-4, strict=True)
    assert env.measures(0) == pytest.approx(reference.measures(0))


@pytest.mark.parametrize(
    ("name", "driver", "episode_count", "expected_crash_rate", "tolerance"),
    [
        ("highway", "keep-going", 10, 0.95, 0),
        ("highway", "random", 10, 0.75, 0),
        ("intersection", "keep-going", 40, 0.78125, 0.02),
        ("intersection", "random", 40, 0.575, 0.02),
    ],
)
def test_crash_rate_matches_highway_env(
    name, driver, episode_count, expected_crash_rate, tolerance
):
    """`expected_crash_rate` is of the same episodes on highway-env 1.12.2, which takes minutes."""
    env, crash_rates = build_env(f"{name}-batched"), []
    for seed in range(episode_count):
        list(run_episode(env, seed, driver))
        crash_rates.append(env.measures(0)[0])
    assert np.mean(crash_rates) == pytest.approx(expected_crash_rate, abs=tolerance + 1e-9)


def test_idm_acceleration_matches_the_formula():
    vehicle, leader = make_vehicle(0, speed=20), make_vehicle(80, speed=20 - math.sqrt(15))
    vehicle[TARGET_SPEED], vehicle[IDM_EXPONENT] = 25, 4
    apply_idm(vehicle, compute_braking(vehicle, leader, 80, IDM), IDM)
    # The desired gap is 10 + 20 * 1.5 + 20 * sqrt(15) / (2 * sqrt(3 * 5)) = 50.
    assert vehicle[ACCELERATION] == pytest.approx(3 * (1 - 0.8**4 - (50 / 80) ** 2))


@pytest.mark.parametrize(
    ("other", "speed", "expected"),
    [
        (make_vehicle(4.5), 0, (True, -0.5, 0)),
        (make_vehicle(0, 2.1), 0, (False, 0, 0)),
        (make_vehicle(5.75), 10, (False, -0.25, 0)),  # The first vehicle covers 1 m in 0.1 s.
        (make_vehicle(0, -3.25, math.pi / 2), 0, (True, 0, 0.25)),
    ],
)
def test_contact_reports_overlap_and_shortest_translation(other, speed, expected):
    overlaps, *translation = compute_contact(make_vehicle(0, speed=speed), other, 0.1)
    assert overlaps == expected[0]
    assert translation == pytest.approx(expected[1:])


def test_nearby_vehicles_are_sorted_by_closest_approach():
    north, west = math.pi / 2, math.pi
    vehicles = np.array([[0, 0, north, 5], [0, -12, north, 5], [20, 20, west, 5], [0, 80, 0, 0]])
    features = observe_nearby_vehicles(vehicles, np.array([0]), 3, 70.0).reshape(3, 8)
    # The third vehicle meets the observer in 4 s, and the fourth is out of range.
    expected = [[1, 20, -20, 0, 5, 4, 0, 0], [1, -12, 0, 5, 0, 0, -12, 0], [0] * 8]
    np.testing.assert_allclose(features, expected, atol=1e-5)
