"""The training loop that all algorithms use."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.typing import ResultDict
from ray.tune import PlacementGroupFactory
from ray.tune.result import DONE, TRAINING_ITERATION
from ray.tune.utils import merge_dicts

from rllib_graphmarl.algorithms import builders, curriculum
from rllib_graphmarl.algorithms.algorithm_config import ALGORITHM_CLASSES, TeamConfig
from rllib_graphmarl.algorithms.devices import run_on_stream, select_device, translate_memory_errors
from rllib_graphmarl.algorithms.evaluation import run_evaluation_episodes, summarize_evaluation
from rllib_graphmarl.algorithms.results import compile_results
from rllib_graphmarl.algorithms.workers import AlgorithmWithWorkers
from rllib_graphmarl.algorithms.zero_sum import ZeroSumCheck
from rllib_graphmarl.core.callbacks import CallbackDispatcher
from rllib_graphmarl.core.learner_group import UpdatePhase
from rllib_graphmarl.core.metrics import STEPS, TrainingMetrics
from rllib_graphmarl.core.prometheus import PrometheusExporter
from rllib_graphmarl.utils.errors import StopRequestedError
from rllib_graphmarl.utils.resources import require_resources
from rllib_graphmarl.utils.schedules import TrainingProgress
from rllib_graphmarl.utils.seeds import generate_seed
from rllib_graphmarl.utils.threads import limit_torch_threads
from rllib_graphmarl.utils.watchdog import WATCHDOG


class TeamAlgorithm(AlgorithmWithWorkers):
    """The RLlib `Algorithm` of every config. A subclass only sets `config_class`."""

    config_class: ClassVar[type[TeamConfig]]
    _time_limit_s = inf
    """`budget_seconds`, or infinity if it was already exceeded when the iteration started."""

    def __init_subclass__(cls) -> None:
        if "config_class" in vars(cls):
            ALGORITHM_CLASSES.setdefault(cls.config_class, cls)

    @classmethod
    def get_default_config(cls) -> TeamConfig:
        return cls.config_class(cls)

    @classmethod
    def default_resource_request(cls, config: TeamConfig | dict[str, Any]) -> PlacementGroupFactory:
        """Return RLlib's request. Raise a `UserError` if the cluster is too small for it."""
        options = config if isinstance(config, dict) else config.to_dict()
        if options.get("device") == "cuda" and not options.get("num_gpus_per_learner"):
            config = options | {"num_gpus_per_learner": 1}
        request = super().default_resource_request(config)
        if ray.is_initialized():
            require_resources(request.bundles, config.get("node_wait_s", TeamConfig.node_wait_s))
        return request

    def setup(self, config: TeamConfig) -> None:
        """Resolve `config` against its environment, then build the buffers and workers."""
        self.seed = generate_seed() if config.seed is None else config.seed
        name, env = config.get_algorithm_name(), getattr(config.env, "__name__", str(config.env))
        default_run_name = f"{name}-{Path(env).name}-{self.seed}"
        if self.runs_under_tune:
            WATCHDOG.enable_process_timeout(config.env_timeout_s)
            default_run_name = self.trial_label
        self.run_name = config.run_name or default_run_name
        # This imports the named callbacks, whose modules the spec then sends to remote runners.
        self.callback_dispatcher = CallbackDispatcher(config)
        self.multi_agent_spec = spec = builders.build_spec(config, self.seed)
        self.config = config  # A copy, whose defaults the spec has adapted to the environment.
        curriculum.check_env_schedule(config, spec)
        initial_weights = self._load_initial_weights()
        self._exporter = PrometheusExporter(run=self.run_name, algorithm=name, env=Path(env).name)
        for warning in spec.get_warnings():
            logging.getLogger(__name__).warning(warning)
        self.callbacks = self.callback_dispatcher.callbacks
        self.after_training_step: Callable[[], bool] = lambda: False
        """Called after each `training_step`. Returning True ends the iteration early."""
        self._num_threads = max(1, int(config.num_cpus_for_main_process))

        modules = spec.get_module_spec(inference_only=True).build()
        actors = {group: module.actor for group, module in modules.items()}
        self._device_choice = select_device(config, spec)
        self.buffers = builders.build_buffers(spec, actors, uses_gpu=self._device_choice.uses_gpu)
        self.snapshot_store = builders.build_snapshot_store(config, spec, actors)
        self._zero_sum_check = ZeroSumCheck(spec)
        actor_metrics = {group: actor.get_metric_names() for group, actor in actors.items()}
        window = config.metrics_num_episodes_for_smoothing
        self.training_metrics = TrainingMetrics(spec, window, actor_metrics)
        with spec.user_code.attach_to(type(config), type(spec)), translate_memory_errors():
            self._start_workers(actors)
            if initial_weights:
                self.learner_group.set_weights(initial_weights)
                self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)
        summary = summarize_evaluation([], self.training_metrics)
        self._record_evaluation({keys.ENV_RUNNER_RESULTS: summary}, iteration=0)
        self.set_up_timers()
        self._dispatch_event("on_algorithm_init")

    @property
    def is_budget_exhausted(self) -> bool:
        """`budget_steps` waits for pending updates; `budget_seconds` leaves them pending."""
        config, metrics = self.config, self.training_metrics
        if metrics.seconds >= (config.budget_seconds or inf):
            return True
        return metrics.steps >= (config.budget_steps or inf) and not self.pending_updates

    @property
    def stage(self) -> int:
        """The number of completed stages, of the `num_evaluations` equal stages of the budget."""
        return int(self.training_progress.budget_fraction * self.config.num_evaluations)

    def extend_budget(self, seconds: float) -> None:
        """Set `budget_seconds` to the training time so far plus `seconds`."""
        self.config.__dict__["budget_seconds"] = self.training_metrics.seconds + seconds

    def set_env_options(self, **options: Any) -> None:
        """Change the training environments of all env runners, from their next sample on.

        The options override `env_config` and `env_schedule`, and are stored in checkpoints. A
        change discards the episodes in progress. Evaluation keeps `env_config`.

        Args:
            **options: Environment options that change neither the agents nor the spaces.
        """
        if (overrides := {**self.env_overrides, **deepcopy(options)}) != self.env_overrides:
            curriculum.check_env_options(self.config, self.multi_agent_spec, overrides)
            self.env_overrides = overrides

    def step(self) -> ResultDict:
        """Run one iteration: repeat `training_step`, then evaluate if an evaluation is due."""
        config, metrics = self.config, self.training_metrics
        initial_status = (self.is_budget_exhausted, self.stage)

        def has_stage_ended() -> bool:
            return (self.is_budget_exhausted, self.stage) != initial_status

        min_end_time = time.perf_counter() + (config.min_time_s_per_iteration or 0)
        min_steps = config.min_sample_timesteps_per_iteration
        budget_s = config.budget_seconds or inf
        self._time_limit_s = budget_s if metrics.seconds < budget_s else inf
        metrics.start_iteration()
        with (
            limit_torch_threads(self._num_threads),
            translate_memory_errors(),
            run_on_stream(self._stream),
        ):
            while True:
                progress = self.training_progress
                with suppress(StopRequestedError):
                    self.training_step()
                has_min_steps = metrics.get_iteration_count(STEPS) >= min_steps
                if self.after_training_step() or has_stage_ended() or WATCHDOG.stop_requested:
                    break
                if has_min_steps and time.perf_counter() >= min_end_time:
                    break
            with metrics.measure_time():
                if self._learner_thread:
                    self._run_updates(UpdatePhase(tuple(progress)), self._get_deadline())
                metrics.read_update_results()
            self.env_runner.set_state(self._update_local_runner())
        interval, iteration = config.evaluation_interval, self.iteration + 1
        if has_stage_ended() or (interval and iteration % interval == 0):
            self.is_evaluation_pending = True
        if config.has_evaluation() and self.is_evaluation_pending:
            with suppress(StopRequestedError):
                evaluation = WATCHDOG.run_call(self.evaluate, "The evaluation")
                self._record_evaluation(evaluation, iteration)
                self.is_evaluation_pending = False
        progress = self.training_progress
        results = compile_results(self, progress, self._get_env_options(progress))
        results[DONE] = self.is_budget_exhausted
        self._exporter.publish_metrics(results, self.training_progress.budget_fraction)
        return results

    def training_step(self) -> None:
        """Sample rollouts, add them to the buffers, and run each group's pending updates.

        With a learner thread, the updates run during the next call's sampling, or at the end of
        the iteration.
        """
        metrics, thread = self.training_metrics, self._learner_thread
        if self.pending_updates:
            with metrics.measure_time():
                self._run_updates(self.pending_updates, self._get_deadline())
            if self.pending_updates or self.is_budget_exhausted:
                return
        budget, start_steps = self.config.budget_steps, metrics.steps
        start_progress = self._get_progress(start_steps - self.sampler.num_partial_steps)
        progress = tuple(start_progress)
        max_steps = budget - start_steps if budget and start_steps < budget else inf
        with metrics.measure_time():
            deadline = self._get_deadline()
            is_remote = self.config.num_env_runners
            get_state = self._get_runner_state if is_remote else self._update_local_runner
            interval = (
                inf if self.sampler.num_partial_steps else self.config.snapshot_interval_steps
            )
            state = self._update_snapshots(interval)  # First: it overwrites the runner's weights.
            state |= get_state(explore=True) | {"training_progress": progress}
            state["env_options"] = self._get_env_options(start_progress)
            run_updates = partial(self._run_updates, UpdatePhase(progress), deadline)
            with thread.run_concurrently(run_updates) if thread else nullcontext():
                samples = self.sampler.collect_samples(state, max_steps, deadline)
            self._aggregate_logs((log for _, log in samples), keys.ENV_RUNNER_RESULTS)
            for rollout, _ in samples:
                self._zero_sum_check.check_rollout(rollout, metrics.steps)
                metrics.add_rollout(rollout)
                for buffer in self.buffers.values():
                    buffer.add_rollout(rollout)
            # A run that is shorter than one rollout or batch still trains on its partial batch.
            is_last = metrics.steps - start_steps >= max_steps or time.perf_counter() >= deadline
            flush = is_last and not all(map(metrics.get_update_count, self.buffers))
            if not thread and (flush or not self.sampler.num_partial_steps):
                self._run_updates(UpdatePhase(progress, final=flush), deadline)

    def cleanup(self) -> None:
        self._exporter.close()
        super().cleanup()

    def wait_for_learner_thread(self) -> None:
        """Call this before saving from another thread while the main thread is sampling."""
        if self._learner_thread:
            self._learner_thread.wait_until_idle()

    def evaluate(self, parallel_train_future: None = None) -> ResultDict:
        """Run `evaluation_duration` new episodes, exploring only if `evaluation_config` says so.

        Args:
            parallel_train_future: Unused; part of RLlib's signature.
        """
        group, metrics = self.eval_env_runner_group, self.training_metrics
        self._dispatch_event("on_evaluate_start")
        with limit_torch_threads(self._num_threads):
            snapshots = self._update_snapshots(inf)
            if custom_function := self.config.custom_evaluation_function:
                group.foreach_env_runner(lambda runner: runner.set_state(snapshots))
                group.sync_weights(from_worker_or_learner_group=self.learner_group)
                result, _, _ = custom_function(self, group)
            else:
                state, count = self._get_runner_state() | snapshots, self.config.evaluation_duration
                episodes, logs = run_evaluation_episodes(group, state, count, self.seed, metrics)
                self._aggregate_logs(logs, keys.EVALUATION_RESULTS, keys.ENV_RUNNER_RESULTS)
                result = {keys.ENV_RUNNER_RESULTS: summarize_evaluation(episodes, metrics)}
                result = merge_dicts(self.metrics.peek(keys.EVALUATION_RESULTS, default={}), result)
        self._dispatch_event("on_evaluate_end", evaluation_metrics=result)
        return result

    def _get_env_options(self, progress: TrainingProgress) -> dict[str, Any]:
        """Return the options that replace those of `env_config` in training."""
        return {**curriculum.get_scheduled_options(self.config, progress), **self.env_overrides}

    def _get_deadline(self) -> float:
        """Return the `time.perf_counter` value at which `budget_seconds` is exhausted."""
        return time.perf_counter() + self._time_limit_s - self.training_metrics.seconds

    def _run_updates(self, updates: UpdatePhase, deadline: float) -> None:
        metrics = self.training_metrics

        def should_stop(group: str) -> bool:
            """`deadline` does not apply to a group's first update."""
            is_trained = group in updates.started_groups or metrics.get_update_count(group) > 0
            return WATCHDOG.stop_requested or (is_trained and time.perf_counter() >= deadline)

        for results in updates.run_updates(self.learner_group, self.buffers, should_stop):
            metrics.add_update_results(results)
        self.pending_updates = None if updates.is_complete else updates

    def _dispatch_event(self, event: str, **kwargs: object) -> None:
        kwargs |= {"algorithm": self, "metrics_logger": self.metrics}
        self.callback_dispatcher.dispatch_event(event, **kwargs)

    def _aggregate_logs(self, logs: Iterable[ResultDict], *key: str) -> None:
        """Merge the metrics that callbacks logged on env runners into `self.metrics`."""
        if nonempty_logs := list(filter(None, logs)):
            self.metrics.aggregate(nonempty_logs, key=key)

    def _record_evaluation(self, evaluation: ResultDict, iteration: int) -> None:
        self.latest_evaluation = evaluation | {TRAINING_ITERATION: iteration}
        self.latest_evaluation[keys.NUM_ENV_STEPS_SAMPLED_LIFETIME] = self.training_metrics.steps


ALGORITHM_CLASSES[TeamConfig] = TeamAlgorithm
