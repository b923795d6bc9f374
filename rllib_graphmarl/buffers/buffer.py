"""The interface between rollouts and train batches."""

from collections.abc import Iterator
from typing import Protocol

from rllib_graphmarl.data.batch import TrainBatch
from rllib_graphmarl.data.rollout import Rollout
from rllib_graphmarl.utils.state_dicts import StateDict


class Buffer(Protocol):
    """Stores one group's rollouts, and decides when its learner gets a batch."""

    def add_rollout(self, rollout: Rollout) -> None: ...

    def iterate_batches(self, *, final: bool = False) -> Iterator[TrainBatch]:
        """Yield one train batch per pending update. `final`: no more steps will be added."""

    def get_metrics(self) -> dict[str, float]: ...

    def get_state(self, *, copy: bool = True) -> StateDict:
        """Return the state. Without `copy`, large arrays are views that `add_rollout` changes."""

    def set_state(self, state: StateDict) -> None: ...
