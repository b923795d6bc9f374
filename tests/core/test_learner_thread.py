import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    assert_weights_equal,
    build_algorithm,
    get_weights,
    train_algorithm,
    train_and_evaluate,
)
from tasks import Echo

from rllib_graphmarl.core import learner_thread
from rllib_graphmarl.utils.errors import DivergedError
from rllib_graphmarl.utils.threads import limit_torch_threads

CONCURRENT_OPTIONS = {"quick": True, "repeatable": False}


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    """A quota of two CPUs, and a fake `ray` module that is not initialized."""
    ray = SimpleNamespace(running=False, is_initialized=lambda: ray.running)
    monkeypatch.setattr(learner_thread, "get_cpu_quota", lambda: 2)
    monkeypatch.setattr(learner_thread, "ray", ray)
    with limit_torch_threads(2):
        yield ray


def register_update_hook(algo, hook):
    optimizer = algo.learner_group._learner.get_optimizer("default_policy")
    minimize_loss = optimizer.minimize_loss
    optimizer.minimize_loss = lambda *arguments: (minimize_loss(*arguments), hook())[0]


@pytest.mark.parametrize(
    ("name", "repeatable", "on_ray", "threads"),
    [
        ("idqn", False, False, 2),
        ("idqn", True, False, 1),
        ("idqn", False, True, 1),
        ("vdac", False, False, 1),
    ],
)
def test_learner_thread_is_used_only_by_off_policy_runs_that_need_not_repeat(
    ray, name, repeatable, on_ray, threads
):
    seen, ray.running = set(), on_ray
    with build_algorithm(name, "two-step", quick=True, repeatable=repeatable) as algo:
        register_update_hook(
            algo, lambda: seen.add((threading.get_ident(), torch.get_num_threads()))
        )
        algo.train()
    assert [torch_count for _, torch_count in seen] == [1] * threads
    assert torch.get_num_threads() == 2


def test_iteration_ends_with_no_pending_update():
    with build_algorithm("qmix", "spread", **CONCURRENT_OPTIONS) as algo:
        for _ in range(3):
            result = algo.train()
            updates = result["learners"]["default_policy"]["num_updates_lifetime"]
            assert updates == result["num_env_steps_sampled_lifetime"] // 16


def test_weights_do_not_depend_on_thread_timing():
    results = []
    for _ in range(2):
        with train_algorithm("gcrl-eda", "spread", 1000, **CONCURRENT_OPTIONS) as algo:
            results.append(get_weights(algo))
    assert_weights_equal(*results)


def test_learner_thread_reaches_the_optimum():
    assert (
        train_and_evaluate("vdn", Echo, 2500, lr=0.01, env_steps_per_update=8, **CONCURRENT_OPTIONS)
        > 1.9
    )


def test_environment_stays_on_the_main_thread():
    threads = set()

    class Watched(Echo):
        def observe(self, agent):
            threads.add(threading.current_thread())
            return super().observe(agent)

    with train_algorithm("idqn", Watched, 200, **CONCURRENT_OPTIONS):
        assert threads == {threading.main_thread()}


def test_update_error_reaches_the_caller():
    def raise_divergence():
        if threading.current_thread() is not threading.main_thread():
            raise DivergedError("From the second thread")

    with build_algorithm("idqn", "two-step", **CONCURRENT_OPTIONS) as algo:
        register_update_hook(algo, raise_divergence)
        with pytest.raises(DivergedError, match="second thread"):
            algo.train()


def test_single_training_step_uses_the_initial_learning_rate():
    with build_algorithm(
        "idqn", "two-step", budget_steps=32, lr=0.01, lr_final_scale=0, **CONCURRENT_OPTIONS
    ) as algo:
        assert algo.train()["learners"]["default_policy"]["learning_rate"] == 0.01


def test_ctrl_c_waits_for_the_running_update():
    finished, waiting = [], threading.Event()

    def run_update():
        waiting.wait()
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        finished.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        pytest.raises(KeyboardInterrupt),
        learner_thread.LearnerThread().run_concurrently(run_update),
    ):
        waiting.set()
    signal.signal(signal.SIGINT, before)
    assert finished
