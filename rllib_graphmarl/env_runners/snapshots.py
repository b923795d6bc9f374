"""Earlier weights of trainable groups: stored on the driver, and loaded by each env runner."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from uuid import uuid4

import ray
import torch

from rllib_graphmarl.core.rl_module import Weights
from rllib_graphmarl.env_runners.rollout_policy import ActorRolloutPolicy
from rllib_graphmarl.models.actor import Actor
from rllib_graphmarl.utils.state_dicts import StateDict

SNAPSHOTS = "snapshots"
type SnapshotWeights = dict[str, dict[int, Weights]]
"""By source group, and by the step count at which the snapshot was taken."""
type SnapshotUpdate = tuple[str, SnapshotWeights | ray.ObjectRef]
"""The weights, after an id that changes whenever they do."""


class SnapshotStore:
    """The most recent snapshots of each source group.

    Args:
        sources: The groups to take snapshots of.
        capacity: The number of snapshots to keep per group.
        is_remote: Whether a remote env runner reads them.
    """

    def __init__(self, sources: Iterable[str], capacity: int, *, is_remote: bool) -> None:
        self.weights: SnapshotWeights = {source: {} for source in sources}
        self._capacity, self._is_remote = capacity, is_remote
        self._update: SnapshotUpdate | None = None

    def add_snapshots(self, steps: int, interval: float, get_actor: Callable[[str], Actor]) -> None:
        """Take a snapshot of each group that has none from the last `interval` steps."""
        for source, versions in self.weights.items():
            if not versions or steps - max(versions) >= interval:
                tensors = get_actor(source).state_dict().items()
                weights = {name: tensor.cpu().numpy().copy() for name, tensor in tensors}
                self._set_versions(source, versions | {steps: weights})

    def get_runner_state(self) -> StateDict:
        """Return the entry for `TeamEnvRunner.set_state`. The weights enter Ray's store once."""
        if not self.weights:
            return {}
        if self._update is None:
            self._update = uuid4().hex, ray.put(self.weights) if self._is_remote else self.weights
        return {SNAPSHOTS: self._update}

    def get_state(self) -> SnapshotWeights:
        return deepcopy(self.weights)

    def set_state(self, state: SnapshotWeights) -> None:
        """A source that `state` lacks has no snapshot until the next `add_snapshots`."""
        for source in self.weights:
            self._set_versions(source, deepcopy(state.get(source, {})))

    def _set_versions(self, source: str, versions: dict[int, Weights]) -> None:
        self.weights[source] = {key: versions[key] for key in sorted(versions)[-self._capacity :]}
        self._update = None


class SnapshotPolicies:
    """An env runner's snapshots. Until the first update, they are copies of `actors`.

    Args:
        actors: The actor of each source group.
    """

    def __init__(self, actors: Mapping[str, Actor]) -> None:
        self._templates = {source: deepcopy(actor) for source, actor in actors.items()}
        self.versions = {g: {0: ActorRolloutPolicy(actor)} for g, actor in self._templates.items()}
        self._update_id = ""

    def apply_update(self, update: SnapshotUpdate) -> None:
        """Replace the content of each dict in `versions`, unless `update` is already applied."""
        update_id, weights = update
        if update_id == self._update_id:
            return
        weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
        for source, policies in self.versions.items():
            policies.clear()
            for steps, arrays in weights[source].items():
                actor = deepcopy(self._templates[source])
                actor.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()})
                policies[steps] = ActorRolloutPolicy(actor)
        self._update_id = update_id
