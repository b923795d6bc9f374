import gc
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import sumolib
from helpers import SMALL_ENV_CONFIGS, build_algorithm, make_collector

from rllib_graphmarl import UserError, make_env
from rllib_graphmarl.env_runners.rollout_policy import RolloutPolicy
from rllib_graphmarl.envs.hooks import make_constant_policy
from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.envs.sumo.road_network import build_signal_graph
from rllib_graphmarl.envs.sumo.scenario import BUNDLED, get_bundled_scenario
from rllib_graphmarl.utils.errors import EnvError

KEEP = 1


def collect_observations(env, steps, seed=0):
    observations = [env.reset(seed=seed)[0]]
    observations += [env.step(dict.fromkeys(env.agents, KEEP))[0] for _ in range(steps)]
    return np.array([list(step.values()) for step in observations])


def find_sumo_actors():
    pids = {child.pid for child in psutil.Process().children(recursive=True)}
    processes = psutil.process_iter(["cmdline"])  # It skips those that exit meanwhile.
    return [p for p in processes if p.pid in pids and "SumoActor" in str(p.info["cmdline"])]


def test_signals_runs_on_libsumo():
    with closing(make_env("signals", **SMALL_ENV_CONFIGS["signals"])) as env:
        env.reset(seed=2**40)
        assert tools.import_libsumo().isLoaded()
        assert not [p for p in psutil.Process().children() if p.name() == "sumo"]


def test_closed_env_garbage_collection_keeps_the_next_simulation():
    old = make_env("signals", **SMALL_ENV_CONFIGS["signals"])
    old.reset()
    old.close()
    with closing(make_env("crossroads")) as new:
        new.reset(seed=0)
        del old
        gc.collect()
        assert new.step(dict.fromkeys(new.agents, KEEP))[0]


def test_unseeded_reset_starts_a_different_episode():
    with closing(make_env("signals", **SMALL_ENV_CONFIGS["signals"])) as env:
        first, repeated, other = (
            collect_observations(env, 19),
            collect_observations(env, 19),
            collect_observations(env, 19, seed=None),
        )
    assert (first == repeated).all()
    assert (first != other).any()


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
def test_concurrent_envs_use_separate_processes_that_exit():
    with (
        closing(make_env("crossroads")) as local_env,
        closing(make_env("crossroads")) as remote_env,
    ):
        expected = collect_observations(local_env, 20)
        local_env.reset(seed=0)
        assert (collect_observations(remote_env, 20) == expected).all()
        assert len(find_sumo_actors()) == 1
        assert (
            list(local_env.step(dict.fromkeys(local_env.agents, KEEP))[0].values()) == expected[1]
        ).all()
        for env in (local_env, remote_env):
            with pytest.raises(EnvError, match="SUMO stopped"):
                env.team_env.get_host(0).submit_call("_spawn_vehicle", 0, "nowhere")()
    deadline = time.monotonic() + 60
    while find_sumo_actors() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not find_sumo_actors()


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
@pytest.mark.extended
def test_remote_runner_trains_multiple_envs_with_evaluation():
    options = {"num_envs_per_env_runner": 2, "num_env_runners": 1, "evaluation_duration": 1}
    with build_algorithm(
        "gcrl",
        "signals",
        SMALL_ENV_CONFIGS["signals"],
        quick=True,
        evaluation_interval=1,
        **options,
    ) as algo:
        result = algo.train()
    assert result["env_runners"]["num_episodes"] == 2
    assert result["evaluation"]["env_runners"]["measures"]["travel_time"] > 0


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.usefixtures("cluster")
def test_reward_function_and_its_imports_reach_a_remote_host(tmp_path):
    (tmp_path / "remote_constants.py").write_text("REWARD = 7")
    source = "import remote_constants\ndef compute_reward(signal): return remote_constants.REWARD"
    (tmp_path / "rewards.py").write_text(source)
    options = {"network": "2x2grid", "reward_fn": f"{tmp_path / 'rewards.py'}:compute_reward"}
    with closing(make_env("crossroads")) as local_env:
        local_env.reset(seed=0)
        with closing(make_env("signals", **options)) as env:
            assert type(env.team_env.get_host(0)).__name__ == "RemoteHost"
            env.reset(seed=0)
            assert set(env.step(dict.fromkeys(env.agents, 0))[1].values()) == {7}


@pytest.mark.parametrize("vehicles", [10, 20, 40])
def test_crossroads_counts_each_trip_as_crash_or_arrival(vehicles):
    collector = make_collector(
        "crossroads", policy=RolloutPolicy(make_constant_policy(KEEP)), num_vehicles=vehicles
    )
    with closing(collector.env):
        steps = collector.collect(199, ["default_policy"]).steps["default_policy"]
        statistics = collector.env.get_host(0)._simulation.statistics
    on_road = steps.obs[:, 0, :, 0]
    assert on_road.sum(-1).mean() > 0.8 * vehicles
    assert (
        statistics.num_trips == statistics.num_crashes + statistics.num_arrivals + on_road[-1].sum()
    )
    assert statistics.num_crashes == (steps.reward == -2).sum()
    assert statistics.num_crashes + statistics.num_arrivals == steps.is_first[1:].sum()
    assert steps.obs[..., 5:8].any((0, 1, 2)).all()  # Right, straight on and left.
    # All vehicles keep the same speed, so these crashes are inside the junction.
    assert statistics.num_crashes > 0.1 * statistics.num_trips


def test_bundled_scenario_files_exist():
    for name in BUNDLED:
        paths = get_bundled_scenario(name).get_files()
        assert [Path(path).is_file() for path in paths] == [True] * 2


def get_neighbors(network, max_distance, signal_ids=None):
    net_file = get_bundled_scenario(network).net_file
    signal_ids = signal_ids or [
        tls.getID() for tls in sumolib.net.readNet(net_file).getTrafficLights()
    ]
    graph = build_signal_graph(net_file, tuple(signal_ids), max_distance)
    return {signal_id: sorted(node.neighbors) for signal_id, node in graph.items()}


def test_signal_graph_passes_junctions_without_agents():
    grid = get_neighbors("grid4x4", 1000)
    assert grid["B1"] == ["A1", "B0", "B2", "C1"]
    assert grid["A0"] == ["A1", "B0"]
    assert get_neighbors("grid4x4", 1000, ["A0", "C0"]) == {"A0": ["C0"], "C0": ["A0"]}
    assert all(get_neighbors("cologne8", 1000).values())
    assert not any(get_neighbors("cologne8", 10).values())


def test_observation_blocks_are_padded_separately():
    with closing(make_env("signals", network="cologne8")) as env:
        observations, simulation = (
            collect_observations(env, 40),
            env.team_env.get_host(0)._simulation,
        )
        phases = simulation.layout.phase_counts
        can_change_offset, density_offset = max(phases), max(phases) + 1
        assert len(set(phases)) > 1
        assert [env.action_space(agent).n for agent in env.agents] == phases
    assert (observations[..., :can_change_offset].sum(-1) == 1).all()
    assert (observations[-1, :, can_change_offset] == 1).all()
    assert observations[-1, :, density_offset:].any(-1).sum() > 4


def test_max_pressure_waits_less_than_fixed_time():
    waiting_times = {}
    for script, fixed in (("max-pressure", False), ("fixed-time", True)):
        collector = make_collector("signals", network="cologne8", num_seconds=500, fixed_time=fixed)
        with closing(collector.env):
            collector.policies = {"default_policy": RolloutPolicy(collector.env.scripts()[script])}
            waiting_times[script] = collector.run_episodes([0])[0].measures[0]
    assert 0 < waiting_times["max-pressure"] < 0.7 * waiting_times["fixed-time"]


@pytest.fixture
def user_files(tmp_path):
    directory = tmp_path / "my städte"
    net, routes = get_bundled_scenario("single-intersection").get_files()
    directory.mkdir()
    files = {"net_file": directory / "a.net.xml", "route_file": directory / "a.rou.xml"}
    for path, original in zip(files.values(), (net, routes), strict=True):
        path.write_text(Path(original).read_text(), encoding="utf-8-sig", newline="\r\n")
    return files


def test_user_files_match_the_bundled_network(user_files):
    runs = []
    for options in (user_files, {"network": "single-intersection"}):
        with closing(make_env("signals", **options)) as env:
            runs.append(collect_observations(env, 20))
    assert runs[0].any()
    assert (runs[0] == runs[1]).all()


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("net_file", None, "no file"),
        ("route_file", None, "no file"),
        ("net_file", "<net><edge", "line"),
        ("route_file", "<routes><vehicle", "line"),
        (
            "route_file",
            '<routes><trip id="v" depart="3000" from="atlantis" to="t_e"/></routes>',
            "atlantis",
        ),
    ],
)
def test_invalid_file_error_names_the_file_and_cause(user_files, key, text, cause):
    user_files[key].unlink() if text is None else user_files[key].write_text(text)
    with pytest.raises(UserError, match=cause) as error:
        make_env("signals", **user_files)
    assert user_files[key].name in str(error.value)


def test_network_without_signals_is_rejected(user_files):
    trip = '<trip id="v" depart="0" from="left0A0" to="A0right0"/>'
    user_files["route_file"].write_text(f"<routes>{trip}</routes>")
    with pytest.raises(UserError, match="has no traffic signals"):
        make_env("signals", **user_files | {"net_file": tools.build_crossroads_network("priority")})
