"""The delay measure and reward, the observation `phases`, and transfer between networks."""

import re
from collections import Counter
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from rllib_graphmarl import UserError
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.envs.sumo import tools
from rllib_graphmarl.envs.sumo.approaches import Approaches
from rllib_graphmarl.envs.sumo.scenario import get_bundled_scenario
from rllib_graphmarl.envs.sumo.signals import Signals
from rllib_graphmarl.experiment.settings import read_settings
from rllib_graphmarl.tuning.studies import Study

EXAMPLE = Path(__file__).parents[2] / "envs" / "signals-resco.yaml"


def open_signals(**options):
    return closing(Signals(VectorEnvConfig(), **options))


def run_script(env, script):
    """Return the sum of the rewards, and the measures by name."""
    step, total = env.reset([0]), 0
    while not step.done[0]:
        step = env.step(env.scripts()[script](step, None))
        total += step.reward.sum()
    return total, dict(zip(env.measure_names, env.measures(0), strict=True))


def test_delay_counts_unfinished_trips_and_vehicles_that_never_entered(tmp_path):
    """The expected value is from a separate `sumo` process, and the routes' departure times."""
    departures = {str(index): index // 2 for index in range(300)}
    trips = [f'<trip id="{k}" depart="{t}" from="n_t" to="t_s"/>' for k, t in departures.items()]
    routes, tripinfo = tmp_path / "routes.xml", tmp_path / "tripinfo.xml"
    vehicle_type = '<vType id="DEFAULT_VEHTYPE" sigma="0" speedDev="0"/>'
    routes.write_text(f"<routes>{vehicle_type}{''.join(trips)}</routes>")
    net = get_bundled_scenario("single-intersection").net_file
    output = ["--tripinfo-output", tripinfo, "--tripinfo-output.write-unfinished"]
    tools.run_program("sumo", "-n", net, "-r", routes, "--end", 100, *output)
    entered = {trip.get("id"): trip.attrib for trip in ElementTree.parse(tripinfo).getroot()}
    delays = [float(trip["timeLoss"]) + float(trip["departDelay"]) for trip in entered.values()]
    waits = [100 - time for key, time in departures.items() if key not in entered and time <= 100]
    assert len(waits) > 50
    assert {float(trip["arrival"]) < 0 for trip in entered.values()} == {True, False}

    with open_signals(net_file=net, route_file=routes, num_seconds=100, reward_fn="delay") as env:
        total_reward, measures = run_script(env, "fixed-time")
    assert measures["delay"] == pytest.approx(np.mean(delays + waits))
    depart_delays = [float(trip["departDelay"]) for trip in entered.values()]
    assert measures["depart_delay"] == pytest.approx(np.mean(depart_delays))
    # The reward counts the pending vehicles at the end of each step of 5 s.
    assert -5 * total_reward == pytest.approx(sum(delays + waits), rel=0.07)


def test_phase_rows_count_the_vehicles_that_each_phase_lets_pass(monkeypatch):
    with open_signals(network="cologne1", observation="phases") as env:
        env.reset([0])
        simulation = env.get_host(0)._simulation
        (signal,) = simulation.signals
        # Links 7 and 8 share a lane. The current phase is 0.
        assert signal.links[7][0][0] == signal.links[8][0][0] != signal.links[0][0][0]
        lights = [state[0] + state[7:9] for state in signal.phase_states]
        assert lights == ["rGg", "rrG", "Grr", "rrr"]
        vehicles = [((signal.id, 8), 50.0, 2.5), ((signal.id, 7), 5.0, 0.0)]
        vehicles += [((signal.id, 0), 150.0, 14.0)]
        approaches = Approaches(vehicles, Counter({(signal.id, 0): 3}), {})
        monkeypatch.setattr(signal.detector, "read_approaches", lambda: approaches)
        rows = np.expm1(simulation.observer.compute_observations()).reshape(8, -1)
    halted, slow = np.eye(8)[3], 0.25 * np.eye(8)[1] + 0.75 * np.eye(8)[4]
    far, none = np.eye(8)[2] + 3 * np.eye(8)[6], np.zeros(8)
    expected = [
        [halted, slow, halted + slow, far],
        [none, none, none, halted + slow + far],  # `slow` has green, but is behind `halted`.
        [far, none, none, halted + slow],
        [none, none, none, halted + slow + far],
    ]
    np.testing.assert_allclose(rows[:4, 2:].reshape(4, 4, 8), expected, atol=1e-6)
    np.testing.assert_allclose(rows[:, 0], np.eye(8)[0], atol=1e-6)
    assert not rows[4:].any()


def test_signal_with_more_than_max_phases_is_rejected():
    with pytest.raises(UserError, match=r"has 4 green phases.*max_phases=4"):
        open_signals(network="cologne1", observation="phases", max_phases=3)


def test_study_has_the_options_of_the_example_on_every_network():
    example = read_settings(EXAMPLE)
    for name, settings in Study("resco").variants.items():
        env_config = example["env_config"] | {"network": re.split("[-/]", name)[0]}
        if name == "arterial4x4/idqn":
            env_config |= {"delta_time": 5, "yellow_time": 2}
        assert {key: settings[key] for key in example} == example | {"env_config": env_config}


@pytest.mark.slow
def test_saved_policy_controls_another_network(run):
    code, _, error = run(f"train --config {EXAMPLE} --steps 120 env.network=ingolstadt1 --out a")
    assert code == 0, error
    code, output, error = run("evaluate a env.network=cologne3 env.num_seconds=100 --episodes 1")
    assert code == 0, error
    assert "delay" in output
