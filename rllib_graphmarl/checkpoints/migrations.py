"""Conversions from every released format to the current one."""

import pickle
import re
from collections.abc import Mapping
from math import log
from pathlib import Path
from typing import Any

import numpy as np

from rllib_graphmarl.utils.errors import CorruptedFileError, UserError
from rllib_graphmarl.utils.imports import import_reference
from rllib_graphmarl.utils.registry import ALGORITHMS
from rllib_graphmarl.utils.state_dicts import StateDict

TEAM_REWARD_ALGORITHMS = ("mappo", "maddpg", "bicnet", "sra-maddpg")
"""Their default was `individual_rewards=true` up to format 2."""
RELEASED_SPACE_OPTIONS = {
    "max_joint_actions": 30_000,
    "max_one_hot_size": None,
    "encode_state_images": False,
}
"""The encoding of spaces up to version 0.5, which lacks these options."""
NUMPY_NAMES = {
    *("numpy:dtype", "numpy:ndarray", "numpy._core.numeric:_frombuffer"),
    *("numpy._core.multiarray:_reconstruct", "numpy._core.multiarray:scalar"),
}
CONTAINER_NAMES = {"collections:Counter", "collections:deque"}
"""Samples in flight and RLlib's metrics hold these."""
RLLIB_SETTINGS = re.compile(
    r"env|env_config|explore|gamma|lr|grad_clip|seed|num_epochs|minibatch_size|replay_mode"
    r"|_?train_batch_size(_per_learner)?|rollout_fragment_length|callbacks_\w+"
    r"|(evaluation_)?num_env_runners|num_learners|num_envs_per_env_runner"
    r"|(num_[cg]pus|custom_resources)_(per_env_runner|per_learner|for_main_process)"
    r"|min_(sample_timesteps|time_s)_per_iteration|metrics_num_episodes_for_smoothing"
    r"|evaluation_(interval|duration|config)|custom_evaluation_function|placement_strategy"
    r"|restart_failed_env_runners|ignore_env_runner_failures|max_num_env_runner_restarts"
)
"""The settings of RLlib's `AlgorithmConfig` that had an effect up to format 2."""
MOVED_CLASSES = {
    "TeamRunner": "rllib_graphmarl.env_runners.env_runner:TeamEnvRunner",
    "TeamAlgorithm": "rllib_graphmarl.algorithms.algorithm:TeamAlgorithm",
    "Flow": "rllib_graphmarl.data.batch:Transitions",
    "Batch": "rllib_graphmarl.data.batch:Batch",
    "QActor": "rllib_graphmarl.models.q_actors:QActor",
    "PolicyActor": "rllib_graphmarl.models.policy_actor:PolicyActor",
}
"""Any other class that moved is found among the package's exports."""
TIME_STEP_KEYS = {
    "present": "alive_mask",
    "fresh": "is_first",
    "last": "done",
    "memory": "hidden_state",
}
STORAGE_KEYS = TIME_STEP_KEYS | {
    "next": "next_index",
    "halts": "stops_sequence",
    "drawable": "is_valid_start",
}
TAIL_KEYS = {
    "row": "runner_row",
    "origin": "episode_start_rows",
    "opened": "episode_start_runner_rows",
}
EPISODE_KEYS = {"actions": "num_agent_steps", "agents": "num_agents"}
ROLLOUT_KEYS = {
    "source": "runner_index",
    "start": "start_row",
    "transitions": "num_env_steps",
    "actions": "num_agent_steps",
    "crashes": "num_crashes",
}
POLICY_KEYS = {"memory": "hidden_state", "held": "repeated_action", "left": "remaining_repeats"}
PARTICLE_KEYS = {"observed": "obs_mask", "final": "final_distances", "said": "message"}
ENV_KEYS = {
    **dict.fromkeys(("spread", "tag", "adversary", "speaker-listener"), PARTICLE_KEYS),
    "matrix-game": {"played": "last_actions"},
    "formation": {"solid": "obstacles", "corner": "start_region"},
    "routing": {
        "places": "router_positions",
        "ends": "link_endpoints",
        "far_end": "adjacent",
        "bits": "router_bits",
    },
}
"""The array attributes of the built-in environments."""
CRITIC_KEYS = {"own": "agent_encoder", "tail": "head", "pictures": "image_encoder"}
NOT_TRAINABLE = re.compile(
    r"average\..*|objective\.target.*|.*normalizer\.\w+|actor\.(dither\.noise|networks\.\d+\.keys)"
)


def is_stored_config(options: Mapping[str, Any]) -> bool:
    """Return whether a run wrote `options`, which then has every option of its version."""
    return {"checkpoints_kept", "default_steps", "node_wait_s"} <= options.keys()


def migrate_options(options: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return a run's `options` with the defaults of format `version` made explicit."""
    if version < 3 or is_stored_config(options):
        options = RELEASED_SPACE_OPTIONS | add_missing_options(options)
    if version >= 3:
        return dict(options)
    defaults = {"group_by": "role"} | ({"encoder": "mlp"} if version == 1 else {})
    migrated = defaults | _migrate_algorithm_options(options)
    if isinstance(groups := options.get("groups"), dict):
        migrated["groups"] = {
            name: _migrate_algorithm_options(group)
            if isinstance(group, dict) and "algorithm" in group
            else group
            for name, group in groups.items()
        }
    return migrated


def add_missing_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Disable the features that are newer than `options`, but enabled by default."""
    missing: dict[str, Any] = {"optimizer": "adam"} if "lr" in options else {}
    if "dueling" in options:  # Q-learning with a network.
        missing["boltzmann"] = False
    if "dueling" in options and "n_step" not in options:  # PQN.
        missing["advantage_learning"] = 0.0
    if "double_q" in options or "clip_param" in options:
        missing["neighbor_weight"] = 0.0
    if "double_q" in options:
        missing["default_replay_capacity"] = 100_000
    if "replay_capacity" in options:
        missing["sample_with_replacement"] = True
    if "mixer_dim" in options:
        missing["mixer_residual"] = False
    if "clip_param" in options:
        missing["advantage_floor"] = 0.0
    if "tau" in options and "n_step" not in options:  # COMA.
        missing |= {"all_action_gradient": False, "advantage_learning": 0.0}
    if isinstance(groups := options.get("groups"), dict):
        options = {**options, "groups": {n: _add_group_options(g) for n, g in groups.items()}}
    return missing | dict(options)


def _add_group_options(group: Any) -> Any:
    has_algorithm = isinstance(group, dict) and "algorithm" in group
    return add_missing_options(group) if has_algorithm else group


def _migrate_algorithm_options(options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    if "mixer" in options or str(options.get("algorithm")).lower() in TEAM_REWARD_ALGORITHMS:
        defaults["individual_rewards"] = True
    if "mixer_dim" in options:  # All options are stored; releases before 0.4.0 lack this one.
        defaults["bound_mixer_state"] = False
    return defaults | dict(options)


def migrate_policy(description: dict[str, Any], weights: Mapping[str, Any]) -> None:
    """Update the contents of a `policy.json` in place."""
    description.setdefault("space_options", RELEASED_SPACE_OPTIONS)
    if description["format"] >= 3:
        return
    description["is_turn_based"] = description.pop("takes_turns", False)
    for group, actor in description["actors"].items():
        if (log_std := weights.get(f"{group}/log_std")) is not None:
            # Only algorithms with a stochastic policy train the standard deviation.
            initial_log_std = np.float32(log(actor["options"]["action_std"]))
            actor["options"]["evaluation_noise"] = bool((log_std != initial_log_std).any())


class Placeholder:
    """Stands in for a pickled class or function, and for whatever calling it returns."""

    reference = ""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __call__(self, *_: object) -> Placeholder:
        return self

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...

    def extend(self, _: object) -> None: ...


class RestrictedUnpickler(pickle.Unpickler):
    """Runs no code from the file: every name but NumPy's and two containers is a `Placeholder`."""

    def find_class(self, module: str, name: str) -> Any:
        if (reference := f"{module}:{name}") in NUMPY_NAMES | CONTAINER_NAMES:
            return super().find_class(module, name)
        return type(name, (Placeholder,), {"reference": reference})


class RenamingUnpickler(pickle.Unpickler):
    """Finds the classes that a user's pickled classes refer to, at their present paths."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except AttributeError, ModuleNotFoundError:
            if not module.startswith("rllib_graphmarl."):
                raise
            return import_reference(MOVED_CLASSES.get(name, f"rllib_graphmarl:{name}"))


def _load_pickle(file: Path, unpickler: type[pickle.Unpickler] = RestrictedUnpickler) -> Any:
    try:
        with file.open("rb") as stream:
            return unpickler(stream).load()
    except (EOFError, FileNotFoundError, pickle.UnpicklingError) as error:
        raise CorruptedFileError(f"The checkpoint file {file} is damaged: {error}") from None


def read_checkpoint_config(
    directory: Path, *, trust_code: bool, run_settings: Mapping[str, Any] = {}
) -> StateDict:
    """Return the content that `config.json` would have for a checkpoint of format 1 or 2.

    Args:
        directory: The checkpoint.
        trust_code: Unpickle the user's classes and functions. Otherwise they become references.
        run_settings: The run's `config.yaml`, which names classes that were pickled by value.
    """
    unpickler = RenamingUnpickler if trust_code else RestrictedUnpickler
    pickled = _load_pickle(directory / "class_and_ctor_args.pkl", unpickler)
    (state,), _ = pickled["ctor_args_and_kwargs"]
    names = list(state)  # RLlib's attributes precede `_inherited`, and our options follow it.
    option_names = set(names[names.index("_inherited") + 1 :]) - {"class"}
    options = {
        name: value
        for name, value in state.items()
        if name in option_names or RLLIB_SETTINGS.fullmatch(name)
        if not (name.startswith("callbacks_") and _is_default_callback(value))
    }
    options = migrate_options(options, 2 if "encoder" in options else 1)
    options["algorithm"] = state["class"]
    if trust_code:
        options["algo_class"] = pickled["class"]
    for name, value in options.items():
        if _has_placeholder(value):
            options[name] = _get_reference(name, value, run_settings)
    inherited = list(state["_inherited"])
    return {"algorithm": options.pop("algorithm"), "options": options, "inherited": inherited}


def _is_default_callback(value: object) -> bool:
    return value is None or getattr(value, "__name__", None) == "RLlibCallback"


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_placeholder, value.values() if isinstance(value, dict) else value))
    return issubclass(value if isinstance(value, type) else type(value), Placeholder)


def _get_reference(option: str, value: Any, run_settings: Mapping[str, Any]) -> Any:
    if option in run_settings:
        return run_settings[option]
    if isinstance(value, type) and option in ("algorithm", "env"):
        names = {path: name for name, path in ALGORITHMS.paths.items()}
        return names.get(value.reference, value.reference)  # type: ignore[attr-defined]
    raise UserError(
        f"The checkpoint's {option} is a pickled Python object. If you trust it, convert it with "
        "`QMIX.from_checkpoint(OLD).save(NEW)`, using your algorithm's class."
    )


def read_checkpoint_state(directory: Path) -> StateDict:
    """Return the state of a checkpoint of format 1 or 2, with the current keys."""
    state = _load_pickle(directory / "algorithm_state.pkl")
    buffers = state.get("feeds") or _read_format_2_buffers(directory / "feeds")
    metrics, sampler = state["tally"], state.get("sampler", {})
    (config,), _ = _load_pickle(directory / "class_and_ctor_args.pkl")["ctor_args_and_kwargs"]
    env_keys = ENV_KEYS.get(str(config["env"]).lower(), {})
    return {
        "learner_group": {"learner": _read_learner(directory / "learner_group/learner", buffers)},
        "metrics_logger": state["metrics_logger"],
        "buffers": {group: _migrate_buffer(buffer) for group, buffer in buffers.items()},
        "env_runners": {i: _migrate_env_runner(r, env_keys) for i, r in state["runners"].items()},
        "sampler": {
            "signature": sampler.get("setting"),
            "num_partial_steps": sampler.get("open_steps", 0),
            "pending_rollouts": list(map(_migrate_rollout, sampler.get("arrived", ()))),
        },
        "training_metrics": {
            "recent_episodes": [_rename_keys(e, EPISODE_KEYS) for e in metrics["recent"]],
            "lifetime": metrics["lifetime"],
            "seconds": metrics["seconds"],
        },
        "pending_updates": None,
        "is_evaluation_pending": False,
        "evaluation": state.get("evaluation"),
        "training_iteration": state["training_iteration"],
        "time_total_s": state["time_total_s"],
    }


def _read_format_2_buffers(directory: Path) -> StateDict:
    buffers = _load_pickle(directory / "state.pkl")
    for buffer in buffers.values():
        arrays = buffer.get("replay", {}).get("arrays", {})
        arrays |= {name: np.load(directory / file, "r") for name, file in arrays.items()}
    return buffers


def _read_learner(directory: Path, groups: Mapping[str, Any]) -> StateDict:
    state = _load_pickle(directory / "state.pkl")
    modules = {g: _load_pickle(directory / "rl_module" / g / "module_state.pkl") for g in groups}
    state["rl_module"] = {
        group: {_migrate_weight_name(name): array for name, array in weights.items()}
        for group, weights in modules.items()
    }
    optimizers = {entry["module_id"]: entry["state"] for entry in state["optimizer"].values()}
    state["optimizer"] = {}
    for group, optimizer in optimizers.items():
        names: list[Any] = [n for n in state["rl_module"][group] if not NOT_TRAINABLE.fullmatch(n)]
        if len(names) != len(indices := optimizer["param_groups"][0]["params"]):
            names = indices  # A user's module has buffers, which look like parameters here.
        state["optimizer"][group] = {names[i]: moments for i, moments in optimizer["state"].items()}
    return state


def _migrate_weight_name(name: str) -> str:
    name = re.sub(r"^(objective\.target\w*(\.\d+)?)\.copy\.", r"\1.network.", name)
    critic = r"^(objective\.(?:critic|target(?:_critic)?\.network))\.(own|tail|pictures)\."
    return re.sub(critic, lambda match: f"{match[1]}.{CRITIC_KEYS[match[2]]}.", name)


def _migrate_buffer(buffer: StateDict) -> StateDict:
    if "replay" not in buffer:
        return {
            "rollouts": [_rename_keys(steps, TIME_STEP_KEYS) for steps in buffer["waiting"]],
            "num_env_steps": buffer["count"],
            "end_position": buffer.get("end", []),
        }
    storage = _rename_keys(buffer["replay"], {"written": "num_rows_written"})
    storage["arrays"] = _rename_keys(storage["arrays"], STORAGE_KEYS)
    storage["tails"] = {i: _rename_keys(tail, TAIL_KEYS) for i, tail in storage["tails"].items()}
    counters = {"num_env_steps_added": buffer["seen"], "pending_env_steps": buffer["unpaid"]}
    return {"storage": storage, "rng": buffer["rng"], **counters}


def _migrate_env_runner(runner: StateDict, env_keys: Mapping[str, str]) -> StateDict:
    runner = _rename_keys(runner, {"setting": "signature", "clock": "training_progress"})
    if collector := runner.get("collector"):
        policies, env = collector["players"], collector["env"]
        env |= {"arrays": _rename_keys(env["arrays"], env_keys)} if env_keys else {}
        runner["collector"] = {
            "rng": collector["rng"],
            "env": env,
            "policies": {group: _rename_keys(policies[group], POLICY_KEYS) for group in policies},
            "episode_returns": collector["scores"][0],
            "episode_agent_steps": collector["scores"][1],
            "step": _rename_keys(collector["step"], TIME_STEP_KEYS),
            "num_rows": collector["rows"],
        }
    return runner


def _migrate_rollout(rollout: StateDict) -> StateDict:
    return _rename_keys(rollout, ROLLOUT_KEYS) | {
        "steps": {g: _rename_keys(steps, TIME_STEP_KEYS) for g, steps in rollout["steps"].items()},
        "episodes": [_rename_keys(episode, EPISODE_KEYS) for episode in rollout["episodes"]],
    }


def _rename_keys(state: Mapping[str, Any], new_names: Mapping[str, str]) -> StateDict:
    return {new_names.get(key, key): value for key, value in state.items()}
