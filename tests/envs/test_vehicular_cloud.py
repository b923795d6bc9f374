import numpy as np
import pytest
from helpers import build_algorithm, make_collector

from rllib_graphmarl.envs.sumo import cloud_model as model
from rllib_graphmarl.envs.sumo import traces

PARAMS = model.Parameters(6, 1, 0.07, eta=0.1, beta=1.0, rho=0.5)


def run_request(units, delay, task=0, pool=10):
    """Return the request's utility and outcome. Task 0 has a deadline of 1 s and a weight of 4."""
    requests, counts, reward = np.zeros(1, model.REQUEST_DTYPE), np.zeros(5, int), np.zeros(1)
    requests["status"], requests["delay"], requests["task"] = model.NEW, delay, task
    while requests["status"] != model.FREE:
        model.process_requests(
            requests, np.array([units]), np.array([0]), pool, PARAMS, counts, reward
        )
    return reward[0], counts.argmax()


@pytest.mark.parametrize(
    ("request_", "utility", "outcome"),
    [
        ({"units": 4, "delay": 0.1}, 4 * (1 - 0.6) - 0.1 * 4, model.ON_TIME),
        ({"units": 3, "delay": 0}, 4 * (1 - 2 / 3) - 0.1 * 3, model.ON_TIME),
        ({"units": 6, "delay": 0.2, "pool": 2}, -0.2 / 0.5, model.LATE),
        ({"units": 1, "delay": 0}, -1, model.DROPPED),
        ({"units": 0, "delay": 0}, -1, model.REJECTED),
    ],
)
def test_utility_matches_hand_computed_values(request_, utility, outcome):
    assert run_request(**request_) == (pytest.approx(utility), outcome)


def test_upload_time_matches_the_shannon_rate():
    # 0.2 W * 1e-4 * 0.015 / (1e-13 W * 100 m cubed) = 3, so 2 bits a hertz, or 20 Mbit/s.
    assert model.compute_upload_seconds(6, 100, 0.015) == pytest.approx(0.3)


@pytest.mark.parametrize("rate", [0.3, 2.0])
def test_trace_matches_arrival_rate_and_dwell_time(rate):
    vehicle_ids = traces.record_trace(rate, 0).vehicle_id
    slots = np.unique(vehicle_ids[vehicle_ids > 0], return_counts=True)[1]
    assert len(slots) / (len(vehicle_ids) * traces.SLOT_SECONDS) == pytest.approx(rate, rel=0.2)
    assert slots.mean() * traces.SLOT_SECONDS == pytest.approx(10, abs=2)


@pytest.mark.parametrize("alpha", [0.5, 1.5])
def test_allocations_stay_within_the_pool_and_each_request_ends_once(alpha):
    options = {"alpha": alpha, "arrival_rate": 2.0, "timescales": 2, "max_cycles": 1000}
    collector = make_collector("vehicular-cloud", 4, **options)
    env, num_pool_shrinks = collector.env, 0
    for _ in range(600):
        previous_units = env.requests["units"].sum(1)
        collector.collect(1, [])
        units, pool = env.requests["units"], env.pools[env.slot]
        num_pool_shrinks += (previous_units > pool).sum()
        assert (units.sum(1) <= pool).all()
        assert 0 <= units.min() <= units.max() <= 6
        assert np.isfinite(env.requests["delay"]).all()
        num_pending = (env.requests["status"] != model.FREE).sum(1)
        assert (
            env.counts[:, model.ARRIVED] == env.counts[:, model.ON_TIME :].sum(1) + num_pending
        ).all()
    assert num_pool_shrinks or alpha > 1


def test_adjustments_are_allowed_only_at_the_interval():
    collector = make_collector("vehicular-cloud", 8, timescales=2, interval=5)
    steps = collector.collect(800, ["adjuster"]).steps["adjuster"]
    assert set(np.flatnonzero(steps.action_mask[..., 1:].any((1, 2, 3))) % 5) == {0}


@pytest.mark.parametrize("name", ["qmix", "maddpg"])
def test_sra_has_a_learner_and_a_buffer_per_timescale(name):
    for prefix, groups in (("", ["default_policy"]), ("sra-", ["allocator", "adjuster"])):
        with build_algorithm(prefix + name, "vehicular-cloud", quick=True) as algo:
            learners = algo.train()["learners"]
            assert list(algo.buffers) == groups
            assert all(learners[group]["num_updates_lifetime"] for group in groups)
