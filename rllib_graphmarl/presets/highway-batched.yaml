all:
  evaluation_epsilon: 0
  gamma: 0.95
  fcnet_hiddens: [64, 64]
  critic_hiddens: [64, 64]
  layer_norm: true
  observe_agent_id: false
  comm_layers: 1
  num_heads: 2
  num_envs_per_env_runner: 128
  lr: 2.0e-3
  lr_final_scale: 0.02
  default_steps: 500_000
  min_sample_timesteps_per_iteration: 50_000
  metrics_num_episodes_for_smoothing: 500

idqn, vdn, qmix, qtran, qtran-alt, gcrl, gcrl-mha, gcrl-msda, gcrl-eda:
  rollout_fragment_length: 8
  replay_capacity: 400_000
  num_steps_sampled_before_learning_starts: 2000
  train_batch_size: 256
  env_steps_per_update: 128
  n_step: 3
  tau: 0.05
  dueling: true
  advantage_learning: 0.5
  weight_averaging: 0.03
  boltzmann: false
  epsilon: [[0, 1.0], [0.05, 0.05], [1, 0.005]]

ippo, mappo:
  optimizer: adam
  lr: 3.0e-3
  train_batch_size: 2048
  lambda_: 0.8
  entropy_coeff: 0.01
