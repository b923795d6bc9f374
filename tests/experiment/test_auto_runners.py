import time
from math import inf
from types import SimpleNamespace

import pytest
import yaml
from helpers import make_quick_settings
from tasks import Echo

from rllib_graphmarl.experiment import auto_runners
from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.parallelism import Planner
from rllib_graphmarl.experiment.step_costs import StepCosts, measure_step_costs
from rllib_graphmarl.utils import cores

SETTINGS = {"algorithm": "mappo", "env": "tasks:Echo", "budget_steps": 200_000}
SLOW_ENV = StepCosts(fixed_s=1e-4, env_s=1e-2, learning_s={1: 1e-4})


def select_options(costs, num_cores, max_runners=None, **options):
    settings = SETTINGS | options
    planner = Planner(build_config(settings), settings, costs, num_cores)
    return planner.get_options(planner.select_plan(max_runners or num_cores))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Four idle cores and no cluster. A measurement returns `machine.costs`."""
    machine = SimpleNamespace(costs=SLOW_ENV, memory=10**11)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(auto_runners.ray_startup, "has_cluster", lambda: False)
    monkeypatch.setattr(auto_runners, "get_core_limit", lambda: 4)
    monkeypatch.setattr(cores.IdleCoreMeter, "count_idle_cores", lambda _: 4)
    monkeypatch.setattr(auto_runners, "get_available_memory", lambda: machine.memory)
    monkeypatch.setattr(auto_runners, "measure_step_costs", lambda *_: machine.costs)
    return machine


def test_plan_divides_environments_and_steps_per_sample():
    assert select_options(SLOW_ENV, 4) == {"num_env_runners": 4, "num_envs_per_env_runner": 4}
    assert select_options(SLOW_ENV, 4, algorithm="qmix") == {
        "num_env_runners": 4,
        "num_envs_per_env_runner": 4,
        "rollout_fragment_length": 128 / 16,
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 16),
        ({"num_envs_per_env_runner": 6}, 6),
        ({"rollout_fragment_length": 64}, 8),
        ({"train_batch_size": 256}, 8),  # Fragments would have 8 steps.
        ({"algorithm": "qmix"}, 8),
    ],
)
def test_plan_doubles_environments_if_the_actor_takes_much_of_a_step(options, expected):
    costs = StepCosts(fixed_s=1e-3, env_s=1e-3, learning_s={1: 1e-4})
    assert select_options(costs, 2, **options)["num_envs_per_env_runner"] == expected


def test_plan_keeps_explicit_options_and_long_on_policy_fragments():
    options = select_options(SLOW_ENV, inf, 64, num_envs_per_env_runner=16)
    assert options == {"num_env_runners": 1024 / (16 * 16), "num_envs_per_env_runner": 16}


@pytest.mark.parametrize(
    ("costs", "options"),
    [
        (SLOW_ENV, {"budget_steps": 2000}),  # 20 s, of which runners save 15.
        (SLOW_ENV, {"budget_steps": None, "budget_seconds": 20}),
        (StepCosts(1e-2, 0, {1: 1e-5}), {}),  # Fewer environments take as long to step.
        (StepCosts(0, 1e-4, {1: 1e-2}), {}),  # Learning dominates.
    ],
)
def test_plan_stays_in_one_process_without_a_gain(costs, options):
    assert select_options(costs, 4, **options) == {"num_env_runners": 0}


def test_plan_uses_only_as_many_runners_as_the_learner_keeps_up_with():
    assert select_options(StepCosts(0, 3e-3, {1: 1e-3}), 16)["num_env_runners"] == 3


def test_plan_gives_idle_cores_to_large_updates():
    costs = StepCosts(0, 1e-5, {1: 8e-3, 2: 4e-3, 4: 2e-3, 8: 1e-3})
    assert select_options(costs, 4) == {"num_env_runners": 0, "num_cpus_for_main_process": 4}


def test_runners_fit_in_memory(machine):
    machine.memory = 2 * 10**9
    assert auto_runners.select_runners(SETTINGS).options["num_env_runners"] == 2


def test_seeded_run_repeats_its_choice_when_costs_change(machine):
    def count_runners(**options):
        return auto_runners.select_runners(SETTINGS | options).options["num_env_runners"]

    assert count_runners(seed=1) == count_runners() == 4
    machine.costs = StepCosts(0, 1e-6)
    assert [count_runners(seed=1), count_runners(seed=2), count_runners()] == [4, 0, 0]


@pytest.mark.usefixtures("machine")
def test_seeded_run_stays_in_one_process_without_a_cache(tmp_path):
    (tmp_path / "cache").touch()
    choice = auto_runners.select_runners(SETTINGS | {"seed": 1})
    assert (choice.options, "not writable" in choice.reason) == ({"num_env_runners": 0}, True)


@pytest.mark.usefixtures("machine")
def test_failed_measurement_selects_no_runner_and_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setattr(auto_runners, "measure_step_costs", measure_step_costs)
    settings = {"env": "tasks:Faulty", "env_config": {"field": "code"}, "seed": 1}
    choice = auto_runners.select_runners(SETTINGS | settings)
    assert (choice.options, "raised" in choice.reason) == ({"num_env_runners": 0}, True)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_measurement_attributes_time_to_each_environment(algorithm, monkeypatch):
    clock, step = SimpleNamespace(seconds=0.0), Echo.step

    def read_clock():
        clock.seconds += 1e-7
        return clock.seconds

    def run_slow_step(env, actions):
        clock.seconds += 0.002
        return step(env, actions)

    monkeypatch.setattr(Echo, "step", run_slow_step)
    monkeypatch.setattr(time, "perf_counter", read_clock)
    costs = measure_step_costs(SETTINGS | {"algorithm": algorithm}, max_threads=2, min_run_s=15)
    assert (costs.fixed_s, costs.env_s) == pytest.approx((0, 0.002), abs=1e-5)
    assert list(costs.learning_s) == [1]
    assert costs.learning_s[1] > 0


def test_command_line_prints_and_stores_the_choice(machine, run, tmp_path):
    machine.costs = StepCosts(0, 1e-5, {1: 1.0, 2: 0.5})
    settings = make_quick_settings("vdn", "two-step")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    code, output, _ = run("train --config config.yaml --steps 64 --out a")
    assert code == 0
    assert "Runners: num_env_runners=0 num_cpus_for_main_process=2 (auto: " in output
    stored = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (stored["num_env_runners"], stored["num_cpus_for_main_process"]) == (0, 2)
    assert "auto:" not in run("train --config a/config.yaml --out b")[1]
    assert "auto:" not in run("resume a --steps 128")[1]
    assert "auto:" in run("resume a --steps 192 --runners auto")[1]
    assert "must be auto or an integer" in run("train vdn two-step --runners many")[2]


def test_core_limit_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert cores.get_core_limit() == cores.IdleCoreMeter().count_idle_cores() == 1
