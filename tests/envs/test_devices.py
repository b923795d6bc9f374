"""The compiled environments, and a user's environment in torch, on devices."""

from functools import cache
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import subsample_cases
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_graphmarl import Outcome, TeamEnv, TeamSpec
from rllib_graphmarl.data.graph import GraphOptions
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.mpe.spread import Spread
from rllib_graphmarl.kernels import parallel
from rllib_graphmarl.kernels.arrays import map_tensors, to_device, to_numpy
from rllib_graphmarl.kernels.call_graph import rebind_callees, rebind_function
from rllib_graphmarl.utils.errors import EnvError
from rllib_graphmarl.utils.registry import ENVIRONMENTS

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SEEDS = [3, 4, 5]
OPTIONS = {
    "spread": {"max_cycles": 7},
    "tag": {"max_cycles": 7, "num_good": 2},
    "adversary": {"max_cycles": 7},
    "speaker-listener": {"max_cycles": 7, "continuous_actions": True},
    "surviving": {"max_cycles": 7, "num_agents": 40, "size": 6},
    "routing": {"max_cycles": 7, "num_packets": 40, "num_routers": 6},
    "highway-batched": {"duration": 7, "vehicles_count": 5, "simulation_frequency": 3},
    # Short, with little traffic: steering below 2 m/s amplifies differences in rounding.
    "intersection-batched": {"duration": 7, "initial_vehicle_count": 3, "spawn_probability": 0.3},
    "foraging": {"max_cycles": 7, "scenario": "2s-6x6-9p-3f"},
    "warehouse": {"max_cycles": 7, "scenario": "tiny-9ag"},
    "matrix-game": {},
    "two-step": {},
}
LARGE_TEAMS = [
    ("spread", {"N": 300, "max_cycles": 3}),
    ("surviving", {"num_agents": 1000, "max_cycles": 12}),
    ("routing", {"num_packets": 300, "max_cycles": 12}),
]
every_env = pytest.mark.parametrize("name", OPTIONS)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build_env(source, device=None, options=None, num_envs=3):
    config = VectorEnvConfig(num_envs, state=True, graph=GraphOptions(), device=device)
    return make_team_env(source, OPTIONS.get(source, {}) if options is None else options, config)


def sample_actions(env, rng):
    zeros = env.spec.make_zero_actions(env.copies)
    if env.spec.continuous:
        return rng.uniform(-1.2, 1.2, zeros.shape).astype(zeros.dtype)
    return rng.integers(env.spec.action_sizes, size=zeros.shape).astype(zeros.dtype)


def run_steps(env, count=20, step_function=None, **step_options):
    """Return each step's fields and final measures. They are read last, to detect aliasing."""
    rng, results = np.random.default_rng(0), []
    for _ in range(count):
        actions = to_device(sample_actions(env, rng), env.device)
        step = (step_function or env.step)(actions, **step_options)
        results.append((step, env.get_all_measures()))
    return [(*step, to_numpy(measures)[to_numpy(step.done)]) for step, measures in results]


def run_from_reset(env, count=20):
    return [env.reset(SEEDS[: env.copies]), *run_steps(env, count)]


def assert_steps_equal(actual, expected, tolerance=0.0):
    for actual_step, expected_step in zip(actual, expected, strict=True):
        for field, expected_field in zip(actual_step, expected_step, strict=True):
            arrays = to_numpy(field), to_numpy(expected_field)
            np.testing.assert_allclose(*arrays, rtol=tolerance, atol=tolerance, strict=True)


@every_env
def test_cpu_tensors_match_numpy(name):
    env, host_env = build_env(name, CPU), build_env(name)
    assert (env.device, env.is_capturable) == (CPU, True)
    assert (host_env.device, host_env.is_capturable) == (None, False)
    steps = run_from_reset(env)
    assert all(map(torch.is_tensor, [*steps[0], env.clock, env.get_all_measures()]))
    assert_steps_equal(steps, run_from_reset(host_env))
    assert env.draw(0).to_array().shape == host_env.draw(0).to_array().shape


@every_env
def test_state_moves_between_host_and_device_in_place(name):
    source, env, host_env = build_env(name), build_env(name, CPU), build_env(name)
    run_from_reset(source, 4)
    addresses = {k: v.data_ptr() for k, v in vars(env).items() if torch.is_tensor(v)}
    env.set_state(source.get_state())
    host_env.set_state(env.get_state())
    expected = run_steps(source)
    assert_steps_equal(run_steps(env), expected)
    assert_steps_equal(run_steps(host_env), expected)
    assert addresses == {k: v.data_ptr() for k, v in vars(env).items() if torch.is_tensor(v)}


@every_env
def test_step_on_device_needs_few_launches_and_no_synchronization(name, monkeypatch):
    env, calls = build_env(name, CPU), []

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view and "empty" not in function.__name__:
                calls.append(function.__name__.partition(".")[0])
            return function(*args, **kwargs or {})

    actions = env.reset(SEEDS).action
    monkeypatch.setattr(parallel, "launch_on_tensors", lambda *_: calls.append("kernel"))
    with OperatorRecorder():
        env.step(actions)
    assert set(calls) <= {"kernel", "fill_", "copy_", "index"}
    assert 2 <= calls.count("kernel") <= len(calls) <= 6


@pytest.mark.parametrize("name", ["tag", "surviving", "routing", "two-step"])
def test_subclass_with_hooks_stays_on_the_host_and_matches_its_base(name):
    class Subclass(ENVIRONMENTS.get(name)):
        def is_over(self):
            return np.logical_not(self.active.any(1))

    env, base_env = build_env(Subclass, CPU, OPTIONS[name]), build_env(name)
    assert (env.supports_device, env.device, env.is_capturable) == (False, None, False)
    assert_steps_equal(run_from_reset(env), run_from_reset(base_env))
    assert env.get_state()["rngs"] == base_env.get_state()["rngs"]
    steps = [[e.reset([1]), *run_steps(e, 9, restart=False)] for e in (env, base_env)]
    assert_steps_equal([s[:12] for s in steps[0]], [s[:12] for s in steps[1]])


def test_subclass_hooks_share_the_generator_and_change_rewards():
    class Wind(Spread):
        def start(self, env_index, rng):
            super().start(env_index, rng)
            self.velocity[env_index] = rng.random()

        def compute_rewards(self):
            return -1 / super().compute_rewards()

    class LargerTeam(Spread):
        N = 5

    env = build_env(Wind, CPU)
    step = env.reset(SEEDS)
    assert step.obs[0, 0, 0] == np.float32(np.random.default_rng(SEEDS[0]).random(13)[-1])
    assert (env.step(step.action).reward > 0).all()
    assert build_env(LargerTeam, CPU).is_capturable


def test_invalid_actions_are_reported():
    env = build_env("speaker-listener")
    actions = env.reset(SEEDS).action
    with pytest.raises(ValueError, match=r"actions has shape \(1, 2, 5\), not \(3, 2, 5\)"):
        env.step(actions[:1])
    with pytest.raises(EnvError, match="observation of agent 'listener_0' is nan"):
        env.step(actions + np.nan)


class NumpyLine(TeamEnv):
    """Agents move on a line, and terminate when they leave it."""

    measure_names = ("distance",)

    def setup(self):
        self.x = np.zeros((self.copies, 4), np.float32)
        spaces = [Box(-9, 9, (1,))] * 4, [Discrete(3)] * 4
        return TeamSpec([f"agent_{i}" for i in range(4)], *spaces, position_size=1)

    def time_limit(self):
        return 6

    def start(self, env_index, rng):
        for agent in range(4):
            self.x[env_index, agent] = rng.uniform(-1, 1)

    def advance(self, actions, running):
        self.x = self.x + 0.5 * self.active * (actions - 1)
        return Outcome(-abs(self.x), terminated=abs(self.x) > 1.5)

    def observe(self, alive_mask):
        return self.positions()

    def positions(self):
        return self.x[..., None].astype(np.float32)

    def measures(self, env_index):
        return (abs(self.x[env_index]).max(),)


class TorchLine(NumpyLine):
    supports_device = True

    def setup(self):
        spec = super().setup()
        self.x = torch.zeros(self.x.shape, device=self.device)
        return spec

    def positions(self):
        return self.x[..., None].clone()


def check_torch_env(device):
    env, restored, numpy_env = (build_env(c, device) for c in (TorchLine, TorchLine, NumpyLine))
    assert (env.device, env.is_capturable, numpy_env.device) == (device, False, None)
    steps = run_from_reset(env)
    for array in (*steps[0], *steps[-1][:12], env.active, env.clock, env.get_all_measures()):
        assert array.device.type == device.type if device else isinstance(array, np.ndarray)
    assert_steps_equal(steps, run_from_reset(numpy_env), 1e-6)
    restored.set_state(env.get_state())
    assert_steps_equal(run_steps(restored), run_steps(env))


@pytest.mark.parametrize("device", [None, CPU])
def test_torch_env_matches_its_numpy_version(device):
    check_torch_env(device)


@pytest.fixture
def parallel_cuda():
    return pytest.importorskip("rllib_graphmarl.kernels.parallel_cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", subsample_cases(OPTIONS, 4))
def test_kernels_compile_to_ptx(name, parallel_cuda, monkeypatch):
    launches = {}

    def record_launch(kernel, shape, arguments):
        launches[kernel] = numba.typeof(map_tensors(to_numpy, arguments))

    monkeypatch.setattr(parallel, "launch_on_tensors", record_launch)
    gpu = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    env = build_env(name, CPU)
    env.reset(SEEDS)
    env.get_all_measures()
    assert len(launches) >= 3
    for kernel, argument_type in launches.items():
        function = parallel_cuda.build_cuda_kernel(kernel.function).py_func
        ptx, _ = parallel_cuda.cuda.compile_ptx(function, (argument_type,), cc=(9, 0))
        assert ".target sm_90" in ptx
        assert ("bar.sync" in ptx) == kernel.synchronizes


@every_env
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_kernels_match_the_cpu_in_the_simulator(name, parallel_cuda, monkeypatch):
    """Run the kernels in Python threads, with blocks of four."""
    from numba.cuda.simulator import kernel as simulator

    @cache
    def simulate_function(function):
        if function in parallel_cuda.THREAD_FUNCTIONS:
            return rebind_function(parallel_cuda.THREAD_FUNCTIONS[function], "thread", variables)
        return rebind_callees(function, simulate_function)

    class CurrentKernel:
        def __getattr__(self, name):
            return getattr(simulator._get_kernel_context(), name)

    def simulate_launch(kernel, shape, arguments):
        callee = {"_kernel_function": simulate_function(kernel.function)}
        function = rebind_function(parallel_cuda._run_thread, "kernel", variables | callee)
        launch_shape = parallel_cuda.get_launch_shape(shape, kernel.synchronizes)
        simulator.FakeCUDAKernel(function, False)[launch_shape](map_tensors(to_numpy, arguments))

    variables = {"cuda": CurrentKernel()}
    expected = run_from_reset(build_env(name, num_envs=2), 9)
    monkeypatch.setattr(parallel_cuda, "WARP_SIZE", 4)
    monkeypatch.setattr(parallel_cuda, "MAX_BLOCK_SIZE", 4)
    monkeypatch.setattr(parallel, "launch_on_tensors", simulate_launch)
    assert_steps_equal(run_from_reset(build_env(name, CPU, num_envs=2), 9), expected, 1e-6)


@requires_cuda
@pytest.mark.parametrize(("name", "options"), [*OPTIONS.items(), *LARGE_TEAMS])
def test_cuda_matches_the_cpu_eagerly_and_in_a_graph(name, options):
    """CUDA fuses multiplications and additions, so floats may differ in their last bits."""
    env, expected = build_env(name, CUDA, options), run_from_reset(build_env(name, None, options))
    assert (env.device, env.is_capturable) == (CUDA, True)
    assert_steps_equal(run_from_reset(env), expected, 1e-5)

    static_actions, graph = env.reset(SEEDS).action, torch.cuda.CUDAGraph()
    state = env.get_state()
    with torch.cuda.graph(graph):
        static_step = env.step(static_actions)
        env.get_all_measures()

    def replay_step(actions):
        static_actions.copy_(actions)
        graph.replay()
        return static_step.map_fields(torch.clone)

    for _ in range(2):
        assert_steps_equal(run_steps(env, step_function=replay_step), expected[1:], 1e-5)
        env.set_state(state)


@requires_cuda
def test_cuda_torch_env_matches_its_numpy_version():
    check_torch_env(CUDA)
