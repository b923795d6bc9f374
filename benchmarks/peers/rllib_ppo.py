"""RLlib's own PPO on Surviving. Prints steps per CPU second: of training, or with `sampling`."""

import sys
import time

import torch
from ray.rllib.algorithms.ppo import PPOConfig

import rllib_graphmarl
from rllib_graphmarl.utils.ray_startup import start_ray

AGENTS, BATCH = 100, 1000

if __name__ == "__main__":
    torch.set_num_threads(1)
    start_ray()
    rllib_graphmarl.register()
    config = PPOConfig().environment("graphmarl/surviving").env_runners(num_env_runners=0)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
    config.multi_agent(count_steps_by="agent_steps")
    config.training(
        train_batch_size=AGENTS * BATCH, minibatch_size=AGENTS * BATCH // 4, num_epochs=4
    )
    algo = config.build_algo()
    algo.env_runner.sample(num_timesteps=10 * AGENTS)
    start_time = time.process_time()
    if "sampling" in sys.argv:
        steps = sum(map(len, algo.env_runner.sample(num_timesteps=AGENTS * BATCH)))
    else:
        steps = algo.train()["env_runners"]["num_env_steps_sampled"]
    print(steps / (time.process_time() - start_time))
    algo.stop()
