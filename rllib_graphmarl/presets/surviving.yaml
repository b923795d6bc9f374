all:
  optimizer: adam
  boltzmann: false
  evaluation_epsilon: 0
  individual_rewards: true
  gamma: 0.97
  observe_last_action: true
  layer_norm: true
  num_heads: 2
  num_envs_per_env_runner: 16
  lr: 2.0e-3
  lr_final_scale: 0.02
  default_steps: 240_000
  min_sample_timesteps_per_iteration: 8000
  metrics_num_episodes_for_smoothing: 16
  evaluation_duration: 16
  fcnet_hiddens: [64]
  critic_hiddens: [64, 64]
  # For off-policy algorithms. Each step has 100 agents, so the batch size is small.
  replay_capacity: 50_000
  train_batch_size: 8
  env_steps_per_update: 16
  n_step: 3
  tau: 0.03
  double_q: false
  advantage_learning: 0.6
  dither: 0.3
  dither_steps: 12
  explore_duration: zeta
  epsilon: [[0, 0.5], [0.3, 0.1], [1, 0.02]]

idqn, vdn, qmix, gcrl, gcrl-mha, gcrl-msda, gcrl-eda:
  weight_averaging: 0.05

# Selfish agents eat food that they cannot use.
gcrl, gcrl-mha, gcrl-msda, gcrl-eda:
  neighbor_weight: 0.5
  gamma: 0.9
  optimizer: muon
  comm_layers: 1
  default_steps: 120_000

pqn-vdn, coma, ippo, mappo:
  train_batch_size: 256
  minibatch_size: 16
  num_epochs: 1

ippo:
  neighbor_weight: 1
  gamma: 0.9
  lambda_: 0.7
  entropy_coeff: 0.03
  optimizer: muon
  lr: 3.0e-3
  weight_averaging: 0.05
  num_envs_per_env_runner: 32
  train_batch_size: 512
  minibatch_size: 32
  default_steps: 200_000

vdac:
  train_batch_size: 64
