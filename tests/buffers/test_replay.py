from itertools import count

import numpy as np
import pytest
from helpers import make_collector
from tasks import Task

from rllib_graphmarl.buffers.replay_storage import ReplayStorage
from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.data.specs import DEFAULT_GROUP

EPISODES = count(1)


class Numbered(Task):
    """Observes 100 * its episode's number + the time. The number gives the length, 1 to 9."""

    truncates = True

    def begin(self):
        self.number = next(EPISODES)
        self.length = self.number % 9 + 1

    def observe(self, agent):
        return np.array([100 * self.number + self.time], np.float32)


def fill_storage(replay, num_rollouts=30):
    """From two runners with different numbers of copies, in rollouts of random length."""
    rng, runners = np.random.default_rng(0), [make_collector(Numbered, n) for n in (2, 3)]
    for _ in range(num_rollouts):
        source = int(rng.integers(2))
        rollout = runners[source].collect(int(rng.integers(1, 30)), [DEFAULT_GROUP], source)
        replay.add_steps(rollout.steps[DEFAULT_GROUP], source, rollout.start_row)
        if replay.num_valid_starts:
            yield replay.sample(64, 1, rng)


def check_windows(batch):
    clock = batch.steps.obs[..., 0, 0].astype(int)
    assert (np.diff(clock, axis=0)[batch.valid_mask] == 1).all()
    assert batch.valid_mask[0].all()
    return clock


@pytest.mark.parametrize("capacity", [100, 10_000])
@pytest.mark.parametrize("mode", ["transitions", "chunks", "episodes"])
@pytest.mark.parametrize("with_replacement", [True, False])
def test_windows_are_consecutive_steps_of_one_environment(mode, capacity, with_replacement):
    for batch in fill_storage(ReplayStorage(capacity, mode, 3, with_replacement=with_replacement)):
        clock = check_windows(batch)
        if mode != "chunks":
            assert (clock[-1] - clock[0] == batch.valid_mask.sum(0)).all()
        if mode == "episodes":
            assert (clock[0] % 100 == 0).all()
            assert (batch.valid_mask.sum(0) == clock[0] // 100 % 9 + 1).all()


def test_transitions_are_stored_once_and_sampled_uniformly():
    replay, collector = ReplayStorage(1000, "transitions", 1), make_collector(Numbered, 2)
    played = 0
    for _ in range(10):
        rollout = collector.collect(5, [DEFAULT_GROUP])
        replay.add_steps(rollout.steps[DEFAULT_GROUP], 0, rollout.start_row)
        played += rollout.num_env_steps
    drawn = replay.sample(400 * played, 1, np.random.default_rng(0)).steps.obs[0, :, 0, 0]
    counts = np.unique(drawn, return_counts=True)[1]
    assert replay.num_valid_starts == len(counts) == played
    assert 300 < counts.min() <= counts.max() < 500


def sample_times(storage, size):
    return storage.sample(size, 1, np.random.default_rng(0)).steps.obs[0, :, 0, 0].tolist()


@pytest.mark.parametrize("capacity", [100, 101, 128, 210, 10_000])
def test_sampling_without_replacement_yields_every_transition_equally_often(capacity):
    storage = ReplayStorage(capacity, "transitions", 1, with_replacement=False)
    list(fill_storage(storage))
    times = [time for _ in range(storage.num_valid_starts) for time in sample_times(storage, 7)]
    assert np.unique(times, return_counts=True)[1].tolist() == [7] * storage.num_valid_starts


def test_sampling_without_replacement_yields_every_transition_of_a_stream_once():
    storage = ReplayStorage(200, "transitions", 1, with_replacement=False)
    collector, times = make_collector(Numbered, 2), []
    for _ in range(300):
        rollout = collector.collect(10, [DEFAULT_GROUP])
        storage.add_steps(rollout.steps[DEFAULT_GROUP], 0, rollout.start_row)
        times += sample_times(storage, rollout.num_env_steps)
    # Independent samples would miss a fraction of 1 / e, or 37%.
    assert len(set(times)) > 0.9 * len(times)


def test_sampling_without_replacement_continues_after_a_restore():
    saved, loaded = (ReplayStorage(200, "transitions", 1, with_replacement=False) for _ in "ab")
    list(fill_storage(saved))
    loaded.set_state(saved.get_state())
    assert sample_times(loaded, 50) == sample_times(saved, 50)


@pytest.mark.parametrize("capacity", [120, 200, 1000])
def test_storage_of_any_capacity_loads_a_saved_one(capacity):
    saved, loaded = ReplayStorage(200, "transitions", 3), ReplayStorage(capacity, "transitions", 3)
    list(fill_storage(saved))
    loaded.set_state(saved.get_state())
    assert len(loaded) == min(capacity, 200)
    check_windows(loaded.sample(500, 1, np.random.default_rng(0)))
    for batch in fill_storage(loaded, num_rollouts=10):
        check_windows(batch)


def test_step_of_100_agents_takes_under_8_kb():
    collector = make_collector("surviving", graph=GraphOptions())
    step = collector.collect(1, [DEFAULT_GROUP]).steps[DEFAULT_GROUP].slice_fields(0)
    assert ReplayStorage.get_row_bytes(step, "transitions") < 8000
