"""Helpers that many tests share."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rllib_graphmarl.data.batch import Batch
from rllib_graphmarl.data.time_step import build_time_step
from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.env_runners.exploration import sample_random_actions
from rllib_graphmarl.env_runners.rollout_policy import RolloutPolicy
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.losses.objective import Context
from rllib_graphmarl.utils.registry import ALGORITHMS

BIN = Path(sys.executable).parent
QUICK_OPTIONS = {
    "fcnet_hiddens": [16],
    "critic_hiddens": [16],
    "num_heads": 2,
    "num_envs_per_env_runner": 4,
    "rollout_fragment_length": 8,
    "train_batch_size": 32,
    "minibatch_size": 16,
    "num_epochs": 1,
    "num_steps_sampled_before_learning_starts": 0,
    "env_steps_per_update": 16,
    "replay_capacity": 2000,
    "evaluation_epsilon": 0.02,
    "min_sample_timesteps_per_iteration": 64,
}
"""Settings under which one iteration takes a few gradient steps in a few milliseconds."""

SMALL_ENV_CONFIGS = {
    "surviving": {"num_agents": 20, "max_cycles": 20},
    "routing": {"max_cycles": 20},
    "foraging": {"max_cycles": 20},
    "warehouse": {"max_cycles": 20},
    "formation": {"max_cycles": 20},
    "highway": {"vehicles_count": 3, "duration": 3},
    "highway-fast": {"vehicles_count": 3, "duration": 5},
    "intersection": {"initial_vehicle_count": 2, "duration": 5},
    "highway-batched": {"vehicles_count": 10, "duration": 8},
    "crossroads": {"max_cycles": 40},
    "signals": {"network": "cologne3", "num_seconds": 100},
    "vehicular-cloud": {"max_cycles": 30, "timescales": 2},
}
"""Options under which each built-in environment's episodes are short."""


def subsample_cases(cases, stride):
    """Return `cases` for `parametrize`. All but every `stride`-th one are marked `extended`."""

    def mark_extended(case):
        if hasattr(case, "marks"):  # A `pytest.param`.
            return pytest.param(*case.values, id=case.id, marks=pytest.mark.extended)
        values = case if isinstance(case, tuple) else [case]
        return pytest.param(*values, marks=pytest.mark.extended)

    return [mark_extended(case) if index % stride else case for index, case in enumerate(cases)]


def _select_quick_options(config):
    return {key: value for key, value in QUICK_OPTIONS.items() if key in config.get_option_types()}


def make_config(name, env, env_config=None, *, quick=False, **options):
    config = ALGORITHMS.get(name)().environment(env, env_config=env_config or {})
    quick_options = _select_quick_options(config) if quick else {}
    config.evaluation(evaluation_config={"explore": False})  # Exact returns need the mode.
    device = "auto" if any("num_gpus" in name for name in options) else "cpu"
    return config.set_options({"seed": 0, "device": device} | quick_options | options)


@contextmanager
def build_algorithm(*args, **kwargs):
    algo = make_config(*args, **kwargs).build_algo()
    try:
        yield algo
    finally:
        algo.stop()


@contextmanager
def train_algorithm(name, env, steps, env_config=None, **options):
    with build_algorithm(name, env, env_config, budget_steps=steps, **options) as algo:
        while not algo.train()["done"]:
            pass
        yield algo


def train_and_evaluate(name, env, steps, env_config=None, **options):
    """Return the evaluated team return after training."""
    with train_algorithm(name, env, steps, env_config, evaluation_duration=100, **options) as algo:
        return algo.evaluate()["env_runners"]["team_return_mean"]


def get_weights(algo):
    """Return every tensor of every learner-side module, by name."""
    state = algo.learner_group.get_state(components="learner/rl_module")["learner"]["rl_module"]
    return {f"{group}/{name}": array for group in state for name, array in state[group].items()}


def assert_weights_equal(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def make_collector(env, num_envs=1, *, policy=None, graph=None, **options):
    team = make_team_env(env, options, VectorEnvConfig(num_envs, state=True, graph=graph))
    policies = {group: policy or RolloutPolicy(sample_random_actions) for group in team.spec.groups}
    collector = Collector(team, policies, np.random.default_rng(0))
    collector.reset(range(num_envs))
    return collector


def collect_rollout(env, num_transitions, num_envs=1, **options):
    """Return the `[T + 1, num_envs]` time steps of an environment with one group."""
    collector = make_collector(env, num_envs, **options)
    (steps,) = collector.collect(num_transitions, collector.env.spec.groups).steps.values()
    return steps


def make_time_step(obs, actions=2, **fields):
    """Return a `[T, B]` time step of tensors with all agents active, overridden by `fields`."""
    obs = torch.as_tensor(obs, dtype=torch.float32)
    active = torch.ones(obs.shape[:-1], dtype=torch.bool)
    step = build_time_step(
        obs,
        active,
        is_first=~active,
        action_mask=active[..., None].repeat(1, 1, 1, actions),
        neighbors=obs[..., :0].long(),
        state=torch.ones(*obs.shape[:2], 1),
        action=torch.zeros_like(active, dtype=torch.int64),
        reward=torch.zeros(obs.shape[:-1]),
        done=~active[..., 0],
    )
    return step._replace(**{name: torch.as_tensor(value) for name, value in fields.items()})


def make_transition_batch(action, reward, *, terminated=False):
    """Return a batch of one transition, in which two agents observe 0 and then 1."""
    action = torch.tensor(action)
    steps = make_time_step(
        [[[[0.0], [0.0]]], [[[1.0], [1.0]]]],
        actions=action.shape[-1] if action.is_floating_point() else 2,
        action=torch.stack([torch.zeros_like(action), action])[:, None],
        reward=[[[0.0, 0.0]], [reward]],
        done=[[False], [terminated]],
        alive_mask=[[[True, True]], [[not terminated] * 2]],
        active=[[[True, True]], [[not terminated] * 2]],
    )
    return Batch(steps, torch.ones(1, 1, dtype=torch.bool), size=1)


def build_objective(name, dims, **options):
    """Return an algorithm's objective without scaling, so that losses can be computed by hand."""
    defaults = {"normalize_observations": False, "scale_rewards": False, "observe_agent_id": False}
    config = ALGORITHMS.get(name)()
    defaults |= {"dueling": False} if "dueling" in config.get_option_types() else {}
    config.set_options(defaults | {"gamma": 0.5} | options)
    return config.objective_class(config.actor_class(dims, config), config)


def set_constant_outputs(module, first, second=None):
    """Make `module` return `first` at a window's first time step, and `second` at its second."""
    rows = torch.nn.Parameter(torch.tensor([first] if second is None else [first, second])[:, None])
    module.forward = lambda x: rows[: len(x)].expand(len(x), *rows.shape[1:])
    return rows


def compute_first_loss(objective, batch, epsilon=0.0):
    context = Context(np.random.default_rng(0), epsilon)
    loss = next(objective.losses(objective.preprocess_batch(batch), context))
    return loss.value, {name: value.item() for name, value in loss.metrics.items()}


def run_cli_process(*arguments, cwd, **environment):
    """Run the command line in a subprocess."""
    return run_python("-m", "rllib_graphmarl", *arguments, cwd=cwd, **environment)


def start_cli_process(*arguments, cwd, **environment):
    """Start the command line in a subprocess, whose output is appended to `cwd / "log"`."""
    command = [sys.executable, "-m", "rllib_graphmarl", *map(str, arguments)]
    with (cwd / "log").open("a") as log:
        return subprocess.Popen(
            command, cwd=cwd, env=os.environ | environment, stdout=log, stderr=log
        )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for child in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def wait_until(condition, timeout=240, interval=0.1):
    """Poll `condition` every `interval` timeout, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was false for {timeout} s."
        time.sleep(interval)
    return value


def format_overrides(settings):
    return [f"{key}={json.dumps(value)}".replace(" ", "") for key, value in settings.items()]


def make_quick_settings(name, env, **options):
    quick_options = _select_quick_options(ALGORITHMS.get(name))
    return {"algorithm": name, "env": env, "seed": 0} | quick_options | options


def run_python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
