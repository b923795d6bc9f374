"""Dispatches RLlib's callbacks. Episode objects are built only for episode callbacks."""

from typing import TYPE_CHECKING, Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.utils import force_list

from rllib_graphmarl.core.callback_entries import load_callbacks
from rllib_graphmarl.core.episode_builder import EpisodeBuilder
from rllib_graphmarl.data.time_step import TimeStep

if TYPE_CHECKING:
    from rllib_graphmarl.env_runners.env_runner import TeamEnvRunner

EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


class CallbackDispatcher:
    """Calls the callback classes and functions of `config.callbacks(...)`, then the named ones."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.callbacks = [callback() for callback in force_list(config.callbacks_class)]
        self.callbacks += load_callbacks(config.get_callback_entries(), RLlibCallback)

    def dispatch_event(self, event: str, **kwargs: object) -> None:
        """Call every callback of `event`, such as `"on_train_result"`, with `kwargs`."""
        functions = getattr(self.config, f"callbacks_{event}")
        make_callback(event, self.callbacks, functions, kwargs=kwargs)

    def has_episode_callbacks(self) -> bool:
        """Return True if a function is set, or a method is overridden, for an episode event."""
        classes = [type(callback) for callback in self.callbacks]
        return any(
            getattr(self.config, f"callbacks_{event}")
            or any(getattr(cls, event) is not getattr(RLlibCallback, event) for cls in classes)
            for event in EPISODE_EVENTS
        )


class EpisodeCallbackDispatcher:
    """A `StepCallback` that dispatches the episode events of each of `runner`'s environments.

    The callbacks receive a `MultiAgentEpisode` with flat observations.
    """

    def __init__(self, runner: TeamEnvRunner) -> None:
        self.runner = runner
        self.builders: dict[int, EpisodeBuilder] = {}

    def __call__(self, previous: TimeStep[np.ndarray] | None, step: TimeStep[np.ndarray]) -> None:
        if previous is None:
            self.builders.clear()
        for env_index in range(len(step.done)):
            if previous is not None and env_index in self.builders:
                self._add_step(env_index, previous.active[env_index], step.slice_fields(env_index))
            elif not step.done[env_index]:
                self._start_episode(env_index, step.slice_fields(env_index))

    def _start_episode(self, env_index: int, step: TimeStep[np.ndarray]) -> None:
        env = self.runner.env
        self.builders[env_index] = builder = EpisodeBuilder(env.spec)
        self._dispatch_event("on_episode_created", env_index)
        builder.add_reset(step, env.get_agent_infos(env_index))
        self._dispatch_event("on_episode_start", env_index)

    def _add_step(self, env_index: int, acted: np.ndarray, step: TimeStep[np.ndarray]) -> None:
        self.builders[env_index].add_step(step, acted, self.runner.env.get_agent_infos(env_index))
        self._dispatch_event("on_episode_step", env_index)
        if step.done:
            self._dispatch_event("on_episode_end", env_index, prev_episode_chunks=[])
            del self.builders[env_index]

    def _dispatch_event(self, event: str, env_index: int, **kwargs: object) -> None:
        runner = self.runner
        runner.callbacks.dispatch_event(
            event,
            episode=self.builders[env_index].episode,
            env_runner=runner,
            metrics_logger=runner.metrics,
            env=runner.env,
            env_index=env_index,
            rl_module=runner.module,
            **kwargs,
        )
