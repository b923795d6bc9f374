"""A simulation in a Ray actor."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayTaskError

from rllib_graphmarl.envs.sumo.local import LocalHost
from rllib_graphmarl.utils.errors import EnvError
from rllib_graphmarl.utils.imports import get_file_modules
from rllib_graphmarl.utils.ray_startup import start_ray
from rllib_graphmarl.utils.user_modules import UserModules


@ray.remote(num_cpus=0)  # Runs while its owner blocks, on the CPU that the owner has reserved.
class SumoActor(LocalHost):
    def __init__(self, import_paths: list[str], pickled_arguments: bytes) -> None:
        """Extend `sys.path` before unpickling: the arguments may refer to the user's modules."""
        sys.path.extend(path for path in import_paths if path not in sys.path)
        _user_modules, *arguments = cloudpickle.loads(pickled_arguments)
        super().__init__(*arguments)


class RemoteHost:
    """The actor exits when this object is collected or this process exits."""

    def __init__(self, simulation_class: type, *arguments: Any) -> None:
        start_ray()
        same_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        actor_class: Any = SumoActor
        for module in get_file_modules():
            cloudpickle.register_pickle_by_value(module)
        self._actor = actor_class.options(scheduling_strategy=same_node).remote(
            sys.path, cloudpickle.dumps((UserModules(), simulation_class, *arguments))
        )

    def submit_call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        if self._actor is None:
            raise EnvError("This environment has been closed.")
        object_ref = self._actor.call_method.remote(method, *arguments)

        def wait_for_result() -> Any:
            try:
                return ray.get(object_ref)
            except RayTaskError as error:
                raise error.cause if isinstance(error.cause, EnvError) else error from None

        return wait_for_result

    def close(self) -> None:
        if self._actor is not None and ray.is_initialized():
            with suppress(RayActorError):
                ray.get(self._actor.close.remote())
        self._actor = None
