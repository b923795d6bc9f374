"""BenchMARL's QMIX on Spread with its own defaults. Prints steps per CPU second."""

import tempfile
import time

import torch
from benchmarl.algorithms import QmixConfig
from benchmarl.environments import PettingZooTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models import MlpConfig


class IterationTimer(Callback):
    """Records the step count and the CPU time at the end of each iteration."""

    samples: list[tuple[int, float]] = []

    def on_train_end(self, training_td: object, group: str) -> None:
        self.samples.append((self.experiment.total_frames, time.process_time()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    config = ExperimentConfig.get_from_yaml()
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.max_n_iters = [], 2
    with tempfile.TemporaryDirectory() as config.save_folder:
        Experiment(
            task=PettingZooTask.SIMPLE_SPREAD.get_from_yaml(),
            algorithm_config=QmixConfig.get_from_yaml(),
            model_config=MlpConfig.get_from_yaml(),
            seed=0,
            config=config,
            callbacks=[IterationTimer()],
        ).run()
    (start_steps, start_time), *_, (end_steps, end_time) = IterationTimer.samples
    print((end_steps - start_steps) / (end_time - start_time))
