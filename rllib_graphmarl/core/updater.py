"""One group's update: a gradient step for every loss that its objective yields."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_graphmarl.core.optimizer import FlatOptimizer, Gradient, Reduction
from rllib_graphmarl.core.rl_module import TeamModule
from rllib_graphmarl.data.batch import Batch, TrainBatch
from rllib_graphmarl.kernels import capture
from rllib_graphmarl.kernels.fusion import FusedFunction, fuse_method
from rllib_graphmarl.kernels.noise import CounterNoise
from rllib_graphmarl.losses.objective import Context, Loss
from rllib_graphmarl.losses.td_loss import TD_ERRORS
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.imports import is_built_in
from rllib_graphmarl.utils.schedules import TrainingProgress, get_schedule_value

COMMON_METRICS = {
    "total_loss": "The minimized loss, including every regularizer.",
    "gradient_norm": "Global norm of the gradient, before clipping.",
    "learning_rate": "The optimizer's learning rate.",
}
type GroupBatches = Iterable[TrainBatch]


class UpdateResult(NamedTuple):
    """The result of one `update` call for one group."""

    num_updates: int
    num_env_steps_trained: int
    lr: float
    metric_names: list[str]
    """Each name occurs once per gradient step."""
    metric_values: Tensor
    """A value per entry of `metric_names`. Reading it waits for the device."""
    td_errors: list[tuple[np.ndarray, Tensor]]
    """The `start_index` of each prioritized batch, with the absolute TD errors of its windows."""


class DifferentiatedLoss(NamedTuple):
    """A `Loss` with its gradient, or None if it has none."""

    value: Tensor
    metrics: Mapping[str, Tensor]
    gradient: Gradient | None


class GroupUpdater:
    """Trains one group. On a GPU, each batch is one CUDA graph if the module supports capture.

    Args:
        module: The group's module, on its device.
        optimizer: Its optimizer.
        rng: The learner's random generator.
        config: The worker config, with `DeviceOptions` resolved.
        reduce: Averages a tensor over the learners in place. None if there is one learner.
    """

    def __init__(
        self,
        module: TeamModule,
        optimizer: FlatOptimizer,
        rng: np.random.Generator,
        config: Any,
        reduce: Reduction | None,
    ) -> None:
        self._module, self._optimizer, self._rng, self._reduce = module, optimizer, rng, reduce
        self._is_remote, device = bool(config.num_learners), module.actor.device
        is_accelerated = capture.is_accelerator(device)
        is_static = is_accelerated and not reduce and capture.supports_capture(module)
        self._noise = CounterNoise(device) if is_static else None
        self._epsilon = torch.zeros((), device=device)
        self._runner = config.build_graph_runner(device, is_static=is_static)
        use_bfloat16 = is_accelerated and config.precision == "bfloat16"
        autocast = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)
        self._autocast = autocast() if use_bfloat16 else None
        if is_static and config.torch_compile:
            self._fuse_methods()

    def run_updates(
        self, batches: GroupBatches, progress: TrainingProgress, is_first_call: bool
    ) -> UpdateResult:
        """Train on `batches`, without waiting for the device.

        Args:
            batches: Any number of batches.
            progress: The time at which schedules are evaluated.
            is_first_call: Whether to update the normalizers from the first batch.
        """
        options = self._module.options
        lr_scale = 1 - progress.budget_fraction * (1 - options.lr_final_scale)
        self._optimizer.set_learning_rate(lr := get_schedule_value(options.lr, progress) * lr_scale)
        self._module.objective.update_coefficients(progress)
        epsilon = get_schedule_value(getattr(options, "epsilon", 0.0), progress)
        context = Context(self._rng, epsilon, lr)
        if self._noise:
            context = Context(self._noise, self._epsilon.fill_(epsilon), lr)

        names: list[str] = []
        values, td_errors, num_steps = [], [], 0
        for batch in batches:
            if self._noise:
                self._noise.seed_from(self._rng)
            is_first = is_first_call and not num_steps
            train = partial(self._train_batch, batch, context, is_first)
            key = (batch.size, is_first)
            results = self._runner.run_function(train, batch.get_arrays(), key)
            batch_names, batch_values, errors = results
            if batch.start_index is not None:
                td_errors.append((batch.start_index, self._merge_td_errors(errors)))
            names += batch_names.splitlines()
            values.append(batch_values)
            num_steps += batch.size
        if num_steps:
            self._average_buffers()
        metrics = torch.cat(values or [torch.zeros(0)])
        metrics = metrics.cpu() if self._is_remote else metrics
        return UpdateResult(names.count("total_loss"), num_steps, lr, names, metrics, td_errors)

    def _train_batch(
        self, source: TrainBatch, context: Context, is_first: bool, *arrays: Tensor
    ) -> tuple[str, Tensor, list[Tensor]]:
        """Return every gradient step's metric names as lines, their values, and any TD errors."""
        objective, self._source = self._module.objective, source
        if is_first:
            objective.update_normalizers(source.replace_arrays(*arrays))
            self._average_buffers()
        losses = objective.losses(self._prepare_batch(*arrays), context)
        if self._autocast:
            losses = iter(self._autocast(partial(next, losses, None)), None)
        names, values, td_errors = [], [], []
        for value, metrics, gradient in map(self._differentiate_loss, losses):
            if gradient:
                self._optimizer.apply_gradient(gradient)
            if self._module.average:
                self._module.average.update_average()
            if TD_ERRORS in metrics:
                metrics = dict(metrics)
                td_errors.append(metrics.pop(TD_ERRORS))
            names += ["total_loss", "gradient_norm", *metrics]
            values += [value, gradient.norm if gradient else value * 0, *metrics.values()]
        with torch.no_grad():
            values = [value.reshape(()) if value.dim() else value for value in values]
            stacked = torch.stack(values) if values else self._epsilon[None][:0]
        return "\n".join(names), stacked, td_errors

    def _merge_td_errors(self, by_member: list[Tensor]) -> Tensor:
        """Return the TD errors in the order of the windows before `Batch.split_windows`."""
        if len(by_member) != len(self._module.actor.networks):
            raise UserError(
                f"prioritize_replay=true needs {type(self._module.objective).__name__} to return "
                "the metrics of compute_td_metrics, once per batch and ensemble member."
            )
        errors = torch.stack(by_member, -1).flatten()
        return errors.cpu() if self._is_remote else errors

    def _prepare_batch(self, *arrays: Tensor) -> Batch[Tensor]:
        return self._module.objective.preprocess_batch(self._source.replace_arrays(*arrays))

    def _differentiate_loss(self, loss: Loss | DifferentiatedLoss) -> DifferentiatedLoss:
        if isinstance(loss, DifferentiatedLoss):
            return loss
        value, metrics = loss
        gradient = (
            self._optimizer.compute_gradient(value, self._reduce) if value.requires_grad else None
        )
        return DifferentiatedLoss(value.detach(), metrics, gradient)

    def _fuse_methods(self) -> None:
        """Fuse what runs for each gradient step."""
        module, objective = self._module, self._module.objective
        fuse_method(objective, "update_target_networks")
        if module.average:
            fuse_method(module.average, "update_average")
        if module.options.off_policy:  # Otherwise it runs once per many steps, on varying shapes.
            fuse_method(self, "_prepare_batch")
        if is_built_in(type(objective)):  # A subclass may add to the loss.
            compute_loss: Any = objective.compute_loss
            fused = FusedFunction(lambda *args: self._differentiate_loss(compute_loss(*args)))
            vars(objective)["compute_loss"] = fused

    def _average_buffers(self) -> None:
        if self._reduce:
            buffers = [buffer for buffer in self._module.buffers() if buffer.is_floating_point()]
            self._reduce(flat := torch.cat([buffer.flatten() for buffer in buffers]))
            for buffer, mean in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(mean.view_as(buffer))
