import json
from itertools import pairwise, starmap

import numpy as np
import onnxruntime
import pytest
from device_cases import LinearEncoder
from helpers import subsample_cases, train_algorithm
from tasks import ContinuousEcho, MixedKinds, RowCue, VariableTeam

from rllib_graphmarl import UserError, load_policy, make_env
from rllib_graphmarl.data.graph import get_required_graph
from rllib_graphmarl.data.spaces import to_env_action
from rllib_graphmarl.env_runners.collector import Collector
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy
from rllib_graphmarl.envs.factory import make_team_env
from rllib_graphmarl.envs.hooks import VectorEnvConfig
from rllib_graphmarl.inference.onnx import export_onnx_model
from rllib_graphmarl.inference.policy_files import read_policy

pytestmark = pytest.mark.slow

SURVIVING = {"num_agents": 20, "max_cycles": 30}
ENCODER = {"encoder": LinearEncoder, "activation": "gelu"}


def collect_episode(directory, env, env_config, groups=None):
    """Return the environment's spec, and the time steps of one deterministic evaluation episode."""
    _, actors = read_policy(directory)
    graph = get_required_graph(actor.options for actor in actors.values())
    config = VectorEnvConfig(graph=graph, groups=groups or {})
    team, steps = make_team_env(env, env_config, config), []
    policies = {
        group: ActorRolloutPolicy(actor, deterministic=True) for group, actor in actors.items()
    }
    Collector(team, policies, None, step_callback=lambda _, step: steps.append(step)).run_episodes(
        [3]
    )
    return team.spec, steps


def iterate_action_pairs(session, spec, steps):
    """Yield the ONNX model's action and the recorded action, for each active agent and step."""
    widths = {node.name: node.shape[-1] for node in session.get_inputs()}
    output_names, outputs = [node.name for node in session.get_outputs()], {}
    for step, next_step in pairwise(steps):
        inputs = {}
        for name, width in widths.items():
            group, _, field = name.rpartition("/")
            group_step = spec.select_group(step, group or "default_policy", include_state=False)
            group_step = group_step.slice_fields(0)
            if field == "memory":
                zeros = np.zeros((len(group_step.obs), width), np.float32)
                inputs[name] = outputs.get(name.replace("memory", "next_memory"), zeros)
            elif field == "neighbors":
                padding = ((0, 0), (0, width - group_step.neighbors.shape[1]))
                inputs[name] = np.pad(group_step.neighbors, padding, constant_values=-1).astype(int)
            elif field == "obs":
                inputs[name] = group_step.obs.astype(np.float32)
            else:
                inputs[name] = getattr(group_step, field)
        outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
        for group, members in spec.groups.items():
            actions = outputs.get("action", outputs.get(f"{group}/action"))
            for row, i in enumerate(members):
                if step.active[0, i]:
                    expected = to_env_action(spec.action_spaces[i], next_step.action[0, i])
                    yield np.ravel(actions[row])[: np.size(expected)], expected


@pytest.mark.parametrize(
    ("name", "env", "env_config", "options", "evaluation_overrides"),
    subsample_cases(
        [
            ("qmix", "spread", {}, {"use_gru": True, "observe_last_action": True} | ENCODER, {}),
            ("gcrl-eda", "surviving", SURVIVING, {"trigger": "drop"}, {"num_agents": 50}),
            ("mappo", "tag", {"continuous_actions": True}, {"communication": "mean"}, {}),
            ("macddpg", ContinuousEcho, {"length": 5}, {}, {}),
            ("idqn", RowCue, {"length": 5}, {"score_actions": True}, {}),
            ("bicnet", VariableTeam, {}, {"use_gru": True}, {}),
            ("mat", VariableTeam, {}, {}, {}),
            ("masac", ContinuousEcho, {"length": 5}, {}, {}),
        ],
        2,
    ),
)
def test_loaded_policy_and_onnx_model_match_evaluation_actions(
    name, env, env_config, options, evaluation_overrides, tmp_path
):
    with train_algorithm(name, env, 200, env_config, quick=True, lr=0.01, **options) as algo:
        algo.save_policy(tmp_path)
    env_config = env_config | evaluation_overrides
    spec, steps = collect_episode(tmp_path, env, env_config)
    model = export_onnx_model(*read_policy(tmp_path), deterministic=True)
    session = onnxruntime.InferenceSession(model)
    pairs = list(iterate_action_pairs(session, spec, steps))
    assert len(pairs) == sum(step.active.sum() for step in steps)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert set(json.loads(metadata["agents"])) == set(spec.groups)

    policy, parallel_env = load_policy(tmp_path), make_env(env, **env_config)
    seed = 3 if isinstance(env, str) else int(np.random.default_rng(3).integers(2**31))
    observations, infos = parallel_env.reset(seed=seed)
    for next_step in steps[1:]:
        actions = policy.act(observations, infos, parallel_env.agents, deterministic=True)
        for agent, action in actions.items():
            i = spec.agents.index(agent)
            expected = to_env_action(spec.action_spaces[i], next_step.action[0, i])
            np.testing.assert_allclose(action, expected, atol=1e-4)
        observations, _, _, _, infos = parallel_env.step(actions)
    assert not parallel_env.agents


def test_onnx_model_returns_components_in_the_units_of_the_environment(tmp_path):
    options = {"observe_last_action": True, "observe_agent_id": False, "lr": 0.05}
    with train_algorithm(
        "ippo", MixedKinds, 100, quick=True, groups={"all": {"agents": "*"}}, **options
    ) as algo:
        algo.save_policy(tmp_path)
    spec, (step, next_step, *_) = collect_episode(tmp_path, MixedKinds, {}, {"all": ["*"]})
    model = export_onnx_model(*read_policy(tmp_path), deterministic=True)
    session, layout = onnxruntime.InferenceSession(model), spec.action_layout
    inputs = {"obs": step.obs[0].astype(np.float32), "active": step.active[0]}
    inputs["action_mask"] = step.action_mask[0, :, : layout.num_logits]
    inputs["memory"] = np.zeros((len(spec.agents), layout.size + 1), np.float32)
    actions, probs = session.run(["action", "action_probs"], inputs)
    assert (layout.find_indices(probs) == layout.find_indices(next_step.action[0])).all()
    signal, _, car, drone, _ = starmap(
        spec.to_env_action, enumerate(layout.decode_actions(next_step.action[0]))
    )
    expected = [*drone["gear"], drone["mode"][0], *drone["mode"][1], drone["load"], *drone["power"]]
    np.testing.assert_allclose(
        [actions[0, 0], *actions[2, -2:], *actions[3]], [signal, *car, *expected], atol=1e-3
    )


def test_onnx_export_rejects_a_tabular_policy(tmp_path):
    with train_algorithm("tabular-q", "two-step", 10) as algo:
        algo.save_policy(tmp_path)
    with pytest.raises(UserError, match="no ONNX form"):
        export_onnx_model(*read_policy(tmp_path))


def test_onnx_details_equal_those_of_the_loaded_policy(tmp_path):
    options = {"quick": True, "observe_last_action": False, "dither": 0}
    with train_algorithm("gcrl-eda", "surviving", 100, SURVIVING, **options) as algo:
        algo.save_policy(tmp_path)
    session = onnxruntime.InferenceSession(export_onnx_model(*read_policy(tmp_path), details=True))
    observations, infos = make_env("surviving", num_agents=30, size=12).reset(seed=0)
    agents, neighbors = list(observations), np.full((30, 24), -1)
    for row, agent in zip(neighbors, agents, strict=True):
        indices = list(map(agents.index, infos[agent]["neighbors"]))
        row[: len(indices)] = indices
    inputs = {"obs": np.float32(list(observations.values())), "neighbors": neighbors}
    inputs["action_mask"] = np.ones((30, 5), bool)
    outputs = session.run(["q_values", "attention_sources", "attention"], inputs)
    (expected,) = load_policy(tmp_path).act_batch([observations], [infos], details=True)
    for agent, q_values, sources, weights in zip(agents, *outputs, strict=True):
        details = expected.details[agent]
        np.testing.assert_allclose(q_values, details["q_values"], atol=1e-4)
        attention = {agents[i]: weights[sources == i].sum() for i in set(sources) - {-1}}
        assert attention == pytest.approx(details["attention"], abs=1e-4)
        assert weights.sum() == pytest.approx(1, abs=1e-4)
