all:
  evaluation_epsilon: 0
  gamma: 0.99
  evaluation_duration: 1

tabular-q, event-q:
  lr: 0.9
  lr_final_scale: 0.5
  epsilon: [[0, 0.1], [0.7, 0.1], [0.9, 0]]
  num_envs_per_env_runner: 32
  train_batch_size: 64
  default_steps: 300_000
