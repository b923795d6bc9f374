"""`signals` on scenarios as SUMO's tools save them."""

import gzip
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import sumo
import yaml
from helpers import run_python

from rllib_graphmarl import UserError, make_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.envs.sumo.signals import Signals
from rllib_graphmarl.utils.imports import import_reference

NODES = """<nodes>
    <node id="center" x="0" y="0" type="traffic_light"/> <node id="west" x="-100" y="0"/>
    <node id="north" x="0" y="100"/> <node id="south" x="0" y="-100"/>
    <node id="crossing" x="100" y="0" type="rail_crossing"/> <node id="east" x="200" y="0"/>
    <node id="rail_start" x="100" y="400"/> <node id="rail_end" x="100" y="-200"/>
    <node id="rail_signal" x="100" y="200" type="rail_signal"/>
</nodes>"""
EDGES = """<edges>
    <edge id="west_in" from="west" to="center"/> <edge id="east_out" from="center" to="crossing"/>
    <edge id="north_in" from="north" to="center"/> <edge id="south_out" from="center" to="south"/>
    <edge id="exit" from="crossing" to="east"/>
    <edge id="track_1" from="rail_start" to="rail_signal" allow="rail"/>
    <edge id="track_2" from="rail_signal" to="crossing" allow="rail"/>
    <edge id="track_3" from="crossing" to="rail_end" allow="rail"/>
</edges>"""
REWARD_SOURCE = """
from reward_weights import WEIGHT

def compute_reward(signal):
    return -WEIGHT * signal.get_total_queued()
"""


def format_routes(timing='begin="0" end="200"'):
    return f"""<routes>
        <flow id="a" from="west_in" to="exit" {timing} period="4"/>
        <flow id="b" from="north_in" to="south_out" {timing} period="4"/>
    </routes>"""


def write_config(directory, options=""):
    """Write a `.sumocfg` that uses option synonyms and relative paths."""
    path = directory / "town.sumocfg"
    inputs = '<net value="town.net.xml"/><r v="town.rou.xml"/>'
    path.write_text(f"<configuration>{inputs}{options}</configuration>")
    return path


def run_episode(env, script=None):
    """Return the `[T, agents]` observations and rewards under a script, or else action 0."""
    with closing(env):
        steps = [env.reset([0])]
        while not steps[-1].done[0]:
            actions = (
                env.scripts()[script](steps[-1], None) if script else env.spec.make_zero_actions(1)
            )
            steps.append(env.step(actions))
    return np.array([s.obs[0] for s in steps]), np.array([s.reward[0] for s in steps[1:]])


def compute_rewards(script=None, **options):
    return run_episode(Signals(VectorEnvConfig(), **options), script)[1]


@pytest.fixture(scope="module")
def net_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("network")
    nodes, edges, net = (directory / f"town.{kind}.xml" for kind in ("nod", "edg", "net"))
    nodes.write_text(NODES)
    edges.write_text(EDGES)
    files = ["-n", nodes, "-e", edges, "-o", net]
    tools.run_program("netconvert", *files, "--tls.default-type", "actuated")
    return net.read_text()


@pytest.fixture
def directory(tmp_path, net_text):
    directory = tmp_path / "my städte"
    directory.mkdir()
    (directory / "town.net.xml").write_text(net_text)
    (directory / "town.rou.xml").write_text(format_routes())
    return directory


@pytest.fixture
def files(directory):
    return {"net_file": directory / "town.net.xml", "route_file": directory / "town.rou.xml"}


@pytest.fixture
def reward_reference(tmp_path):
    (tmp_path / "reward_weights.py").write_text("WEIGHT = 2")
    (tmp_path / "rewards.py").write_text(REWARD_SOURCE)
    return f"{tmp_path / 'rewards.py'}:compute_reward"


@pytest.mark.parametrize(
    ("options", "expected_obs_sum", "expected_return"),
    [
        ({"network": "cologne8"}, 1074.2864, -51.0),
        ({"network": "cologne3", "reward_fn": "diff-waiting-time"}, 566.5314, -0.22),
        ({"network": "2x2grid", "reward_fn": "pressure"}, 434.8988, -65.0),
        ({"network": "4x4-lucas", "reward_fn": "average-speed"}, 3009.07, 244.6017),
        ({"network": "3x3grid"}, 989.027, -47.0),
    ],
)
def test_bundled_network_matches_sumo_rl(options, expected_obs_sum, expected_return):
    """The expected values were recorded with sumo-rl 1.4.5's `SumoEnvironment`."""
    obs, rewards = run_episode(
        Signals(VectorEnvConfig(), num_seconds=100, **options), "max-pressure"
    )
    assert obs.sum(dtype=float) == pytest.approx(expected_obs_sum, abs=1e-3)
    assert rewards.sum(dtype=float) == pytest.approx(expected_return, abs=1e-3)


@pytest.mark.parametrize("program_type", ["actuated", "delay_based"])
def test_adaptive_program_is_overridden_by_actions(files, net_text, program_type):
    files["net_file"].write_text(net_text.replace('"actuated"', f'"{program_type}"'))
    env = Signals(VectorEnvConfig(), **files, num_seconds=150)
    assert env.spec.agents == ["center"]  # Neither the level crossing nor the rail signal.
    queue = -run_episode(env)[1][:, 0]
    assert queue[-10:].min() >= 10  # The program would have served the red approach.


def test_gzipped_files_are_loaded(files):
    for key, path in files.items():
        files[key] = path.with_suffix(".xml.gz")
        files[key].write_bytes(gzip.compress(path.read_bytes()))
    assert compute_rewards(**files, num_seconds=40).sum() < 0
    files["route_file"].write_bytes(files["route_file"].read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read .*town\.rou\.xml\.gz"):
        Signals(VectorEnvConfig(), **files)


@pytest.mark.parametrize("timing", ['begin="28800" end="29000"', 'begin="8:00:00"'])
def test_late_demand_moves_the_begin_time(files, timing):
    files["route_file"].write_text(format_routes(timing))
    assert compute_rewards(**files, num_seconds=40).sum() < 0


def test_episode_without_departures_is_rejected(files):
    with pytest.raises(UserError, match=r"between seconds 500 and 4100.*0 to 200.*begin_time"):
        Signals(VectorEnvConfig(), **files, begin_time=500)


def test_config_file_sets_the_interval_and_step_length(directory):
    times = '<begin value="0:01:40"/><end value="140"/><step-length value="0.2"/>'
    with closing(Signals(VectorEnvConfig(), config_file=write_config(directory, times))) as env:
        env.reset([0])
        assert env.time_limit() == 8
        env.step(env.spec.make_zero_actions(1))
        simulation = tools.import_libsumo().simulation
        assert (simulation.getTime(), simulation.getDeltaT()) == (105, 0.2)


def test_saved_state_sets_the_begin_time(directory, monkeypatch):
    saving = ["--save-state.times", 30, "--save-state.files", directory / "state.xml", "--end", 31]
    tools.run_program("sumo", "-c", write_config(directory), *saving)
    monkeypatch.setenv("STATE_DIRECTORY", str(directory))
    config_file = write_config(directory, '<load-state value="${STATE_DIRECTORY}/state.xml"/>')
    with closing(Signals(VectorEnvConfig(), config_file=config_file)) as env:
        env.reset([0])
        assert tools.import_libsumo().simulation.getTime() == 30
        assert tools.import_libsumo().vehicle.getIDCount() > 0


def test_config_file_outputs_do_not_touch_user_files(directory, monkeypatch):
    monkeypatch.chdir(directory)
    detector = '<inductionLoop id="loop" lane="west_in_0" pos="9" period="5" file="loop.xml"/>'
    (directory / "town.add.xml").write_text(f"<additional>{detector}</additional>")
    options = """<a value="town.add.xml"/> <tripinfo value="trips.xml"/> <log value="log.txt"/>
        <fcd-output value="fcd.xml"/> <output-suffix value="_1"/> <human-readable-time value="1"/>
        <device.rerouting.output value="weights.xml"/> <random value="true"/> <end value="40"/>"""
    write_config(directory, options)
    for name in ("trips.xml", "loop.xml", "log.txt"):
        (directory / name).write_text("previous result")
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    with closing(Signals(VectorEnvConfig(), config_file="town.sumocfg")) as env:
        env.reset([0])
        env.step(env.spec.make_zero_actions(1))
        assert env.measures(0)[1] > 0
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_additional_files_define_types_and_programs(files, directory):
    types, program, buses = (directory / name for name in ("types.xml", "tls.xml", "bus.xml"))
    types.write_text('<additional><vType id="bus" vClass="bus"/></additional>')
    states = ["GGrr", "yyrr", "rruu", "rrGG", "rryy", "rrrr", "Grrr"]
    phases = "".join(f'<phase duration="9" state="{state}"/>' for state in states)
    logic = f'<tlLogic id="center" type="static" programID="custom">{phases}</tlLogic>'
    program.write_text(f"<additional>{logic}</additional>")
    buses.write_text(
        '<routes><trip id="c" type="bus" depart="1" from="west_in" to="exit"/></routes>'
    )
    config_file = write_config(directory, '<additional-files value="types.xml"/>')
    options = {"route_file": [files["route_file"], buses], "additional_files": program}
    with closing(Signals(VectorEnvConfig(), config_file=config_file, **options)) as env:
        assert env.spec.action_spaces[0].n == 3
        env.reset([0])
        env.step(env.spec.make_zero_actions(1))
        assert "c" in tools.import_libsumo().vehicle.getLoadedIDList()


def test_ramp_meter_has_a_red_action():
    config_file = Path(sumo.SUMO_HOME, "tools", "game", "ramp.sumocfg")
    with closing(make_env("signals", config_file=config_file)) as env:
        env.reset(seed=0)
        (agent,) = env.agents
        for _ in range(3):
            env.step({agent: 1})
        assert tools.import_libsumo().trafficlight.getRedYellowGreenState(agent) == "r"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "agent_count"), [("square", 12), ("fkk_in", 2)])
def test_sumo_game_scenario_runs(name, agent_count):
    config_file = Path(sumo.SUMO_HOME, "tools", "game", f"{name}.sumocfg")
    rewards = compute_rewards(config_file=config_file, num_seconds=60)
    assert rewards.shape == (12, agent_count)
    assert rewards.sum() < 0


def test_fixed_time_script_keeps_the_program():
    options = {"network": "2x2grid", "num_seconds": 150}
    expected = compute_rewards(**options, fixed_time=True)
    assert (compute_rewards("fixed-time", **options) == expected).all()
    assert (compute_rewards(**options) != expected).any()


def test_uncontrolled_signals_keep_their_programs():
    with closing(Signals(VectorEnvConfig(), network="2x2grid", controlled_signals=[5, 1])) as env:
        assert env.spec.agents == ["1", "5"]
        actions = env.scripts()["fixed-time"](env.reset([0]), None)
        actions[0, 0] = 0
        env.step(actions)
        programs = list(map(tools.import_libsumo().trafficlight.getProgram, "1256"))
    assert programs == ["online", "0", "0", "0"]


def test_reward_function_is_called_and_stored_by_reference(reward_reference):
    options = {"network": "2x2grid", "num_seconds": 50}
    expected = 2 * compute_rewards(**options)
    assert expected.any()
    function = import_reference(reward_reference)
    for reward_fn in (reward_reference, function, lambda signal: function(signal) + 0):
        assert (compute_rewards(**options, reward_fn=reward_fn) == expected).all()
    stored = yaml.safe_dump(Signals.validate_option("reward_fn", function))
    assert yaml.safe_load(stored) == reward_reference


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_fn": "queues"}, "Did you mean 'queue'"),
        ({"reward_fn": "math:pi"}, "not a function"),
        ({"reward_fn": lambda signal: None}, "returned None for signal '1'"),
        ({"controlled_signals": ["x"]}, "controlled_signals: 'x'"),
        ({"controlled_signals": []}, "at least 1 item"),
    ],
)
def test_invalid_option_error_names_the_cause(options, message):
    with pytest.raises(UserError, match=message):
        compute_rewards(network="2x2grid", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('<unknown-option value="1"/>', "unknown-option"),
        ('<a value="missing.xml"/>', r"missing\.xml"),
        ('<begin value="noon"/>', "noon"),
        ('<mesosim value="true"/>', "mesosim"),
        ('<begin value="50"/><end value="20"/>', "ends at second 20"),
    ],
)
def test_invalid_config_file_error_names_the_cause(directory, options, message):
    with pytest.raises(UserError, match=message):
        Signals(VectorEnvConfig(), config_file=write_config(directory, options))


@pytest.mark.slow
def test_traci_imported_first_stays_usable(tmp_path):
    script = """
import traci
from rllib_graphmarl import make_env
env = make_env("signals", network="2x2grid")
env.reset(seed=0)
assert env.step(dict.fromkeys(env.agents, 0))[0]
assert not traci.isLibsumo() and not traci.isLoaded()
"""
    process = run_python("-c", script, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
