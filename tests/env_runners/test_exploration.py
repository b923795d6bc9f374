from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_time_step

from rllib_graphmarl.env_runners.exploration import EZGreedy
from rllib_graphmarl.utils.schedules import TrainingProgress, get_schedule_value

AGENTS = 4000
STEP = make_time_step(torch.zeros(1, 1, AGENTS, 1), actions=3)
GREEDY = torch.full((1, 1, AGENTS), -1)
"""Not a real action, so that exploration shows."""


def build_exploration(duration):
    explore, rng = EZGreedy(duration, GREEDY.shape, GREEDY.device), np.random.default_rng(0)
    return lambda epsilon, step=STEP: explore(step, GREEDY, epsilon, rng).numpy()


def start_exploration(duration):
    explore = build_exploration(duration)
    return partial(explore, 0.0), explore(1.0)


@pytest.mark.parametrize("z", [1, 4])
def test_exploring_fraction_matches_epsilon_and_duration(z):
    explore = build_exploration(z)
    fraction = np.mean([explore(0.2) >= 0 for _ in range(100)])
    assert fraction == pytest.approx(0.2 * z / (0.2 * z + 0.8), abs=0.01)


def test_random_action_repeats_for_z_steps():
    continue_exploration, first = start_exploration(3)
    assert [(continue_exploration() == first).mean() for _ in range(3)] == [1, 1, 0]


def test_zeta_durations_fall_with_their_square():
    continue_exploration, _ = start_exploration("zeta")
    longer = [(continue_exploration() >= 0).mean() for _ in range(2)]
    one = 6 / np.pi**2
    assert longer == pytest.approx([1 - one, 1 - one - one / 4], abs=0.025)


def test_repetition_ends_at_a_spawn_or_an_illegal_action():
    continue_exploration, _ = start_exploration(9)
    assert (continue_exploration(STEP._replace(is_first=~STEP.is_first)) == -1).all()
    continue_exploration, first = start_exploration(9)
    masked = continue_exploration(
        STEP._replace(action_mask=STEP.action_mask & torch.tensor([False, True, True]))
    )
    assert (masked == np.where(first == 0, -1, first)).all()


def test_schedules_follow_the_budget_or_steps():
    clock = TrainingProgress(steps=250, budget_fraction=0.1)
    assert get_schedule_value([[0, 1.0], [0.5, 0.0]], clock) == pytest.approx(0.8)
    assert get_schedule_value([[0, 1.0], [1000, 0.0]], clock) == pytest.approx(0.75)
    assert get_schedule_value(0.3, clock) == 0.3
