all:
  optimizer: adam
  boltzmann: false
  evaluation_epsilon: 0
  individual_rewards: true
  gamma: 0.95
  fcnet_hiddens: [128, 64]
  observe_agent_id: false
  comm_layers: 1
  num_heads: 2
  max_neighbors: 8
  num_envs_per_env_runner: 1 # Each additional environment needs a Ray actor.
  lr: 1.5e-3
  lr_final_scale: 0.05
  min_sample_timesteps_per_iteration: 2000
  metrics_num_episodes_for_smoothing: 10
  # For off-policy algorithms.
  train_batch_size: 64
  env_steps_per_update: 10
  n_step: 4
  advantage_learning: 0
  tau: 0.03
  epsilon: [[0, 1.0], [0.2, 0.03], [1, 0.005]]

idqn:
  fcnet_hiddens: [128, 128]
  optimizer: muon
  lr: 4.0e-3
  weight_averaging: 0.05
  evaluation_epsilon: 0.02
