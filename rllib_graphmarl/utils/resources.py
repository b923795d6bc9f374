"""Checks that a cluster has the resources for a run's actors, and requests those that it lacks."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import ray
from ray.rllib.algorithms import AlgorithmConfig

from rllib_graphmarl.utils import ray_private
from rllib_graphmarl.utils.errors import UserError

POLL_INTERVAL_S = 0.5
type Bundle = Mapping[str, float]

logger = logging.getLogger(__name__)


def get_actor_bundles(config: AlgorithmConfig, evaluation_config: AlgorithmConfig) -> list[Bundle]:
    """Return the resources that each remote env runner and learner reserves."""
    check_learner_gpus(config)
    bundles: list[Bundle] = []
    for runners in (config, evaluation_config):
        bundles += [get_runner_bundle(runners)] * runners.num_env_runners
    return bundles + get_learner_bundles(config)


def get_runner_bundle(config: AlgorithmConfig) -> Bundle:
    bundle = {"CPU": config.num_cpus_per_env_runner, "GPU": config.num_gpus_per_env_runner}
    return bundle | config.custom_resources_per_env_runner


def get_learner_bundles(config: AlgorithmConfig) -> list[Bundle]:
    num_cpus, num_gpus = config.num_cpus_per_learner, config.num_gpus_per_learner
    bundle = {"CPU": int(not num_gpus) if num_cpus == "auto" else num_cpus, "GPU": num_gpus}
    return [bundle | (config.custom_resources_per_learner or {})] * config.num_learners


def uses_nccl(config: AlgorithmConfig) -> bool:
    """Return whether learners average their gradients with NCCL, which needs a GPU per rank."""
    return config.num_learners > 1 and config.num_gpus_per_learner > 0


def check_learner_gpus(config: AlgorithmConfig) -> None:
    """Raise a `UserError` if Ray could place two of a run's learners on one GPU."""
    if uses_nccl(config) and config.num_gpus_per_learner <= 0.5:
        raise UserError(
            f"With num_gpus_per_learner={config.num_gpus_per_learner:g}, two of the "
            f"{config.num_learners} learners could share a GPU, which NCCL does not support. "
            "Set num_gpus_per_learner=1, or num_learners=1."
        )


def split_resources(config: AlgorithmConfig, run_count: int) -> dict[str, float]:
    """Return the options with which `run_count` time-sliced runs share one run's resources.

    NCCL learners keep their GPUs, so each run needs its own.
    """
    actor_counts = config.num_env_runners, config.num_learners, config.evaluation_num_env_runners
    if run_count == 1 or not any(actor_counts):
        return {}
    names = ["num_gpus_per_env_runner"]
    if config.num_learners and not uses_nccl(config):
        names.append("num_gpus_per_learner")
    gpus = {name: getattr(config, name) / run_count for name in names}
    return gpus | {"num_cpus_per_env_runner": 0, "num_cpus_per_learner": 0}


def require_resources(
    bundles: Sequence[Bundle],
    timeout_s: float,
    run_count: int = 1,
    optional_bundles: Sequence[Bundle] = (),
) -> None:
    """Wait until the cluster is large enough for all `bundles`, and request nodes meanwhile.

    Args:
        bundles: The resources of each actor.
        timeout_s: How long to wait while no node joins and the autoscaler launches none.
        run_count: The number of seeds that `bundles` are for.
        optional_bundles: Those of actors that may start later, on a cluster that can grow.

    Raises:
        UserError: After `timeout_s`, or at once if this process started Ray.
    """
    if ray_private.is_private_instance():
        bundles = [*bundles, *optional_bundles]
    if can_place_bundles(bundles, nodes := get_node_resources()):
        return
    if ray_private.is_private_instance():
        raise _make_capacity_error(bundles, nodes, run_count)
    logger.warning(f"Waiting for nodes with {_format_bundle(_sum_bundles(bundles))}.")
    with _place_demand([*bundles, *optional_bundles]):
        deadline, node_count = time.monotonic() + timeout_s, len(nodes)
        while not can_place_bundles(bundles, nodes := get_node_resources()):
            if len(nodes) > node_count or ray_private.is_cluster_growing():
                deadline, node_count = time.monotonic() + timeout_s, len(nodes)
            elif time.monotonic() >= deadline:
                raise _make_capacity_error(bundles, nodes, run_count)
            time.sleep(POLL_INTERVAL_S)


def request_nodes(bundles: Sequence[Bundle], timeout_s: float) -> bool:
    """Place demand for `bundles`, and return whether the cluster starts to grow in `timeout_s`."""
    deadline, node_count = time.monotonic() + timeout_s, len(get_node_resources())
    with _place_demand(bundles):
        while time.monotonic() < deadline and not ray_private.is_private_instance():
            if len(get_node_resources()) > node_count or ray_private.is_cluster_growing():
                return True
            time.sleep(POLL_INTERVAL_S)
    return False


def get_node_resources() -> list[Bundle]:
    """Return the total resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def is_own_node_alive() -> bool:
    """Return whether the cluster still lists the node of this process."""
    node_id = ray.get_runtime_context().get_node_id()
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == node_id)


def can_place_runners(config: AlgorithmConfig, count: int) -> bool:
    """Return whether the live nodes are large enough for `count` runners and the learners."""
    bundles = [get_runner_bundle(config)] * count + get_learner_bundles(config)
    return can_place_bundles(bundles, get_node_resources())


def log_resource_wait(bundles: Sequence[Bundle]) -> None:
    """Log a warning if the resources for `bundles` are currently in use."""
    required, available = _sum_bundles(bundles), ray.available_resources()
    if any(available.get(name, 0) < amount for name, amount in required.items()):
        logger.warning(f"Waiting for {_format_bundle(required)} to become free.")


def can_place_bundles(bundles: Sequence[Bundle], nodes: Sequence[Bundle]) -> bool:
    """Return whether first-fit places all `bundles`, in order of most resource types, then CPUs."""
    remaining = [Counter(node) for node in nodes]
    nonzero_bundles = (+Counter(bundle) for bundle in bundles)
    for bundle in sorted(nonzero_bundles, key=lambda b: (-len(b), -b["CPU"])):
        candidates = (n for n in remaining if all(n[key] >= bundle[key] - 1e-6 for key in bundle))
        if (node := next(candidates, None)) is None:
            return False
        node.subtract(bundle)
    return True


@contextmanager
def _place_demand(bundles: Sequence[Bundle]) -> Iterator[None]:
    """An autoscaler adds nodes only for pending demand. Separate groups allow a partial supply."""
    with ExitStack() as stack:
        for bundle in filter(None, (+Counter(bundle) for bundle in bundles)):
            stack.callback(ray.util.remove_placement_group, ray.util.placement_group([{**bundle}]))
        yield


def _make_capacity_error(
    bundles: Sequence[Bundle], nodes: Sequence[Bundle], run_count: int
) -> UserError:
    required = _sum_bundles(bundles)
    capacity = {name: _sum_bundles(nodes)[name] for name in required}
    subject = f"The {run_count} seeds need" if run_count > 1 else "The run needs"
    return UserError(
        f"{subject} {_format_bundle(required)} for {len(bundles)} "
        f"process{'es' * (len(bundles) > 1)}, which cannot be placed on {len(nodes)} "
        f"node{'s' * (len(nodes) > 1)} with {_format_bundle(capacity)} in total. Reduce "
        f"{'seeds, ' * (run_count > 1)}num_env_runners, num_learners or num_cpus_per_env_runner, "
        "or add nodes."
    )


def _sum_bundles(bundles: Sequence[Bundle]) -> Counter[str]:
    return sum(map(Counter, bundles), Counter())


def _format_bundle(bundle: Bundle) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
