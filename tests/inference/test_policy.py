import json
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import build_algorithm, run_python, train_algorithm
from tasks import MixedKinds, Recall, Task, VariableTeam

from rllib_graphmarl import UserError, load_policy, make_env

RELEASED_POLICY = Path(__file__).parents[1] / "released" / "2" / "gcrl-eda" / "policy"


def save_policy(directory, *args, **options):
    with build_algorithm(*args, quick=True, **options) as algo:
        algo.save_policy(directory)
    return directory


def test_load_policy_and_act_do_not_import_ray(tmp_path):
    script = (
        "import sys; from rllib_graphmarl import load_policy, make_env;"
        "print(len(load_policy('.').act(*make_env('spread').reset())), 'ray' in sys.modules)"
    )
    assert (
        run_python("-c", script, cwd=save_policy(tmp_path, "qmix", "spread")).stdout == "3 False\n"
    )


def test_hidden_state_persists_until_reset(tmp_path):
    options = {"lr": 0.02, "epsilon": 0.7, "tau": 0.1, "gamma": 0.9, "max_seq_len": 4, "seed": 1}
    with train_algorithm("vdn", Recall, 3000, quick=True, use_gru=True, **options) as algo:
        algo.save_policy(tmp_path)
    policy = load_policy(tmp_path)
    for cue in (0, 1, 2):
        policy.reset()
        actions = [policy.act({"a": obs, "b": obs}) for obs in (cue, 3, 3)]
        assert actions[-1] == {"a": cue, "b": cue}


def test_act_batch_equals_separate_episodes_of_different_lengths_and_team_sizes(tmp_path):
    options = {"use_gru": True, "observe_last_action": True, "observe_agent_id": False}
    policy = load_policy(
        save_policy(tmp_path, "ippo", "spread", {"continuous_actions": True}, **options)
    )
    rng, size = np.random.default_rng(0), policy.actors["default_policy"].dims.obs
    team_sizes = [[3, 3, 3], [3, 3], [3, 4, 5]]
    episodes = [[{f"agent_{i}": rng.random(size) for i in range(n)} for n in x] for x in team_sizes]
    expected = []
    for episode in episodes:
        policy.reset()
        expected.append([policy.act(obs, deterministic=True) for obs in episode][-1])
    states = {}
    for remaining in (3, 2, 1):
        indices = [i for i, episode in enumerate(episodes) if len(episode) >= remaining]
        outputs = policy.act_batch(
            [episodes[i][-remaining] for i in indices],
            states=[pickle.loads(pickle.dumps(states.get(i))) for i in indices],
            deterministic=True,
        )
        states = {i: output.state for i, output in zip(indices, outputs, strict=True)}
    for output, actions in zip(outputs, expected, strict=True):
        np.testing.assert_allclose([*output.actions.values()], [*actions.values()], atol=1e-6)
    with pytest.raises(UserError, match="`states` must be a list with one entry"):
        policy.act_batch([episodes[0][0]], states=[None, None])


def test_details_hold_q_values_and_attention_by_neighbor_id():
    policy, env = load_policy(RELEASED_POLICY), make_env("spread")
    observations, infos = env.reset(seed=0)
    (output,) = policy.act_batch([observations], [infos], deterministic=True, details=True)
    for agent, action in output.actions.items():
        details = output.details[agent]
        assert details["q_values"].argmax() == action
        assert {agent} < details["attention"].keys() <= {agent, *infos[agent]["neighbors"]}
        assert sum(details["attention"].values()) == pytest.approx(1, abs=1e-4)


def test_details_hold_unpadded_distributions_in_the_units_of_the_environment(tmp_path):
    policy = load_policy(save_policy(tmp_path, "ippo", MixedKinds, groups={"all": {"agents": "*"}}))
    observations, infos = MixedKinds().reset()
    (output,) = policy.act_batch([observations], [infos], deterministic=True, details=True)
    signal, car, drone = map(output.details.get, ("signal_0", "car_0", "drone_0"))
    assert signal == {"action_probs": pytest.approx([0.5, 0, 0.5], abs=0.02)}
    assert car["action_mean"] == pytest.approx(output.actions["car_0"], abs=1e-4)
    assert car["action_std"] == pytest.approx([5, 5])
    assert drone["action_probs"].sum() == pytest.approx(5)


def test_graph_policy_supports_a_larger_team(tmp_path):
    policy = load_policy(save_policy(tmp_path, "gcrl-eda", "surviving", {"num_agents": 100}))
    env = make_env("surviving", num_agents=1000)
    assert list(policy.act(*env.reset(seed=0))) == env.agents


def test_policy_with_agent_ids_rejects_a_larger_team(tmp_path):
    policy = load_policy(save_policy(tmp_path, "idqn", "surviving", {"num_agents": 4}))
    with pytest.raises(UserError, match=r"trained on 4 agents .* cannot control 5"):
        policy.act(*make_env("surviving", num_agents=5).reset())


def test_act_preserves_agent_ids_and_applies_masks(tmp_path):
    agents = [7, ("x", 1)]
    policy = load_policy(save_policy(tmp_path, "mappo", Task, {"possible_agents": agents}))
    for legal_action in range(3):
        infos = {agent: {"action_mask": np.arange(3) == legal_action} for agent in agents}
        assert policy.act(dict.fromkeys(agents, np.ones(1)), infos) == dict.fromkeys(
            agents, legal_action
        )


def test_act_returns_actions_only_for_alive_agents(tmp_path):
    policy, env = (
        load_policy(save_policy(tmp_path, "gcrl", VariableTeam, use_gru=True)),
        VariableTeam(),
    )
    observations, infos = env.reset()
    while env.agents:  # The environment asserts which agents act.
        observations, _, _, _, infos = env.step(policy.act(observations, infos, env.agents))
    assert env.time == 6


def test_load_policy_reports_missing_corrupted_and_newer_files(tmp_path):
    with pytest.raises(UserError, match="no policy"):
        load_policy(tmp_path)
    file = save_policy(tmp_path, "vdn", "two-step") / "policy.json"
    description = json.loads(file.read_text())
    weights = (tmp_path / "weights.safetensors").read_bytes()
    for content in (b"truncated", weights[:-2] + b"??"):
        (tmp_path / "weights.safetensors").write_bytes(content)
        with pytest.raises(UserError, match="damaged"):
            load_policy(tmp_path)
    file.write_text(json.dumps(description | {"format": description["format"] + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        load_policy(tmp_path)


def test_load_policy_does_not_import_code_named_in_the_file(tmp_path):
    (tmp_path / "payload.py").write_text("raise SystemExit")
    file = save_policy(tmp_path, "gcrl", "two-step") / "policy.json"
    file.write_text(file.read_text().replace('"mean"', json.dumps(f"{tmp_path}/payload.py:Block")))
    with pytest.raises(UserError, match="Import it before loading"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("actors.default_policy.dims.obs", 10**10),
        ("actors.default_policy.dims.actions", 10**9),
        ("actors.default_policy.dims.agents", 10**9),
        ("actors.default_policy.options.fcnet_hiddens", [16_384] * 32),
        ("actors.default_policy.options.fcnet_hiddens", [3]),
        ("actors.default_policy.options.communication", ["mean"] * 10_000),
        ("spaces.0.observation", {"type": "Box", "shape": [10**5, 10**5], "dtype": "float32"}),
        ("spaces.0.action.n", 10**10),
        ("position_size", 10**10),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_load_policy_rejects_sizes_that_mismatch_the_weights(tmp_path, key_path, value):
    shutil.copytree(RELEASED_POLICY, tmp_path, dirs_exist_ok=True)
    parent = description = json.loads((tmp_path / "policy.json").read_text())
    *keys, last_key = key_path.split(".")
    for key in keys:
        parent = parent[int(key) if key.isdigit() else key]
    parent[last_key] = value
    (tmp_path / "policy.json").write_text(json.dumps(description))
    start_time = time.monotonic()
    with pytest.raises(UserError):
        load_policy(tmp_path)
    assert time.monotonic() - start_time < 5
