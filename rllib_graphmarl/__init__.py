"""Multi-agent and graph reinforcement learning for Ray RLlib.

Exports are imported lazily, so `load_policy` and `make_env` do not import Ray.
"""

from typing import Any

from rllib_graphmarl.utils.imports import disable_rllib_jax_import, import_reference
from rllib_graphmarl.utils.registry import ALGORITHMS

disable_rllib_jax_import()

_CONFIGS = {path.partition(":")[2]: path for path in ALGORITHMS.built_in.values()}
_EXPORTS = {
    "AgentInputs": "models.mixers:AgentInputs",
    "Communication": "models.communication.base:Communication",
    "Encoder": "models.encoder:Encoder",
    "Exploration": "env_runners.exploration:Exploration",
    "ExplorationContext": "env_runners.exploration:ExplorationContext",
    "GraphModule": "rllib_adapters.graph_module:GraphModule",
    "GraphQModule": "rllib_adapters.graph_module:GraphQModule",
    **{
        name: f"rllib_adapters.networks:{name}"
        for name in (
            "COMACritic",
            "ClusterActor",
            "GCRLEDAEnsemble",
            "GraphActor",
            "MSDA",
            "QMIXMixer",
        )
    },
    "Messages": "models.communication.base:Messages",
    "Mixer": "models.mixers:Mixer",
    "OnPolicyConfig": "algorithms.on_policy:OnPolicyConfig",
    "ReplayConfig": "algorithms.off_policy:ReplayConfig",
    "Schedule": "utils.schedules:Schedule",
    "TeamAsOneAgent": "rllib_adapters.envs:TeamAsOneAgent",
    "Outcome": "envs.hooks:Outcome",
    "TeamEnv": "envs.base:TeamEnv",
    "TeamSpec": "data.specs:TeamSpec",
    "Policy": "inference.policy:Policy",
    "UserError": "utils.errors:UserError",
    "load_policy": "inference.policy:load_policy",
    "make_env": "envs.factory:make_env",
    "register": "rllib_adapters.registration:register",
    **_CONFIGS,
    **{name.removesuffix("Config"): path.removesuffix("Config") for name, path in _CONFIGS.items()},
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_reference(f"{__name__}.{_EXPORTS[name]}")


def __dir__() -> list[str]:
    return __all__
