all:
  optimizer: adam
  boltzmann: false
  evaluation_epsilon: 0
  individual_rewards: true
  gamma: 0.98
  reward_floor: 0 # With the congestion penalty, packets learn to wait and throughput falls.
  fcnet_hiddens: [128, 128]
  layer_norm: true
  num_heads: 2
  comm_layers: 1
  max_neighbors: 8
  num_envs_per_env_runner: 32
  lr: 2.0e-3
  lr_final_scale: 0.02
  min_sample_timesteps_per_iteration: 9600
  metrics_num_episodes_for_smoothing: 32
  evaluation_duration: 32
  # For off-policy algorithms.
  replay_capacity: 30_000
  train_batch_size: 16
  env_steps_per_update: 32
  n_step: 4
  advantage_learning: 0
  tau: 0.05
  double_q: false
  epsilon: [[0, 1.0], [0.2, 0.05], [1, 0.01]]

pqn-vdn, coma, ippo, mappo, vdac:
  train_batch_size: 512
  minibatch_size: 64
  num_epochs: 2
