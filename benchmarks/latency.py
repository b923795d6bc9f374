"""Time one step of a loaded policy and of its ONNX model, on one thread."""

import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
from results import record_row
from timing import format_number

from rllib_graphmarl import load_policy, make_env
from rllib_graphmarl.inference.onnx import export_onnx_model
from rllib_graphmarl.inference.policy_files import read_policy
from rllib_graphmarl.utils.registry import ALGORITHMS

CASES: dict[str, tuple[str, str, dict[str, Any], list[dict[str, Any]]]] = {
    "`qmix` with a GRU": ("qmix", "spread", {"use_gru": True}, [{}]),
    "`mappo`, continuous": ("mappo", "spread", {}, [{"continuous_actions": True}]),
    "`gcrl-eda`": ("gcrl-eda", "surviving", {}, [{}, {"num_agents": 1000, "size": 95}]),
}
"""By label: algorithm, environment, options and env configs. The first builds the policy."""


def measure_median_ms(call: Callable[[], Any]) -> float:
    call()
    return 1000 * median(timeit.repeat(call, number=1, repeat=200))


def make_model_inputs(
    model: Any, env: Any, observations: dict, infos: dict
) -> dict[str, np.ndarray]:
    inputs = {}
    for node in model.get_inputs():
        shape = (len(observations), *node.shape[1:])
        inputs[node.name] = np.ones(shape, bool if "bool" in node.type else np.float32)
    inputs["obs"][:] = list(observations.values())
    if "neighbors" in inputs:
        inputs["neighbors"] = np.full(inputs["neighbors"].shape, -1)
        for row, info in zip(inputs["neighbors"], infos.values(), strict=True):
            row[: len(info["neighbors"])] = list(map(env.agents.index, info["neighbors"]))
    return inputs


if __name__ == "__main__":
    one_thread = onnxruntime.SessionOptions()
    one_thread.intra_op_num_threads = 1
    for label, (algorithm, name, options, variants) in CASES.items():
        config = ALGORITHMS.get(algorithm)().environment(name, env_config=variants[0])
        algo = config.training(**options).build_algo()
        with tempfile.TemporaryDirectory() as directory:
            algo.save_policy(directory)
            policy = load_policy(directory)
            model = onnxruntime.InferenceSession(
                export_onnx_model(*read_policy(directory)), one_thread
            )
        algo.stop()
        for variant in variants:
            env = make_env(name, **variant)
            reset_result = env.reset(seed=0)
            policy.reset()
            policy_ms = measure_median_ms(partial(policy.act, *reset_result))
            inputs = make_model_inputs(model, env, *reset_result)
            onnx_ms = measure_median_ms(partial(model.run, None, inputs))
            times = map(format_number, (policy_ms, onnx_ms))
            record_row("latency", label, f"{len(env.agents):,}", *times)
