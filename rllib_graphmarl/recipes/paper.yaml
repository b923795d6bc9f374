# `recipe=paper`: each algorithm's published method. A paper's equations take precedence, and its
# authors' code supplies the values that it omits.
#
# An entry has the options of the entry that it `extends`, then its own, and ignores those that its
# algorithm lacks. It must state every option that affects learning: tests/algorithms/test_recipes.py
# names the missing ones. `N episodes` is N times the option `episode_length`.

# The value that disables each addition, and the parameters of the disabled features.
base:
  activation: relu
  advantage_floor: 0
  advantage_learning: 0
  all_action_gradient: false
  attention_kl_coeff: 0
  boltzmann: false
  bound_mixer_state: false
  communication: null
  dither: 0
  double_q: false
  dueling: false
  encoder: auto
  evaluation_epsilon: 0
  evaluation_noise: false
  exploration: null
  explore_duration: 1
  grad_clip: null
  l2_coeff: 0
  lambda_: 0
  layer_norm: false
  lr_final_scale: 1
  mix_advantage_signs: false
  mixer: null
  mixer_residual: false
  n_step: 1
  neighbor_radius: null
  neighbor_weight: 0
  normalize_observations: false
  normalize_values: false
  num_envs_per_env_runner: 1
  observe_agent_id: false
  observe_last_action: false
  optimizer: adam
  optimizer_epsilon: 1.0e-8
  overlap_sampling: false
  prioritize_replay: false
  replay_mode: auto
  reward_floor: null
  rollout_fragment_length: auto
  sample_with_replacement: true
  scale_rewards: false
  score_actions: false
  share_parameters: true
  teammate_scale: 1
  trigger: null
  use_gru: false
  weight_averaging: 0
  weight_decay: 0

  cluster_by: encoding
  cluster_extra_range: 0.6
  cluster_k: 0.1
  cluster_range: 0.1
  cluster_response: sensitive
  comm_layers: 2
  default_replay_capacity: 100_000
  dilated_activation: false
  dilation_sampler: rank
  dilations: [1, 2, 3]
  dither_steps: 8
  hypernet_dim: 64
  importance_exponent: [[0, 0.4], [1, 1.0]]
  max_neighbors: 24
  max_seq_len: 16
  mixer_dim: 32
  mixer_heads: 4
  num_heads: 4
  num_weighted_neighbors: 4
  priority_exponent: 0.6
  trigger_sigma: 0.05

# Value decomposition

pymarl:
  extends: base
  fcnet_hiddens: [64]
  use_gru: true
  observe_agent_id: true
  observe_last_action: true
  individual_rewards: true
  gamma: 0.99
  optimizer: rmsprop
  optimizer_epsilon: 1.0e-5
  lr: 5.0e-4
  grad_clip: 10

idqn:
  extends: pymarl
  source: The IQL baseline of Rashid et al. (2020), with PyMARL's values.
  epsilon: [[0, 1.0], [50_000, 0.05]]
  replay_mode: episodes
  replay_capacity: 5000 episodes
  train_batch_size: 32 episodes
  num_steps_sampled_before_learning_starts: 32 episodes
  env_steps_per_update: 1 episode
  rollout_fragment_length: 1 episode
  tau: 1
  target_update_interval: 200

vdn:
  extends: idqn
  source: The VDN baseline of Rashid et al. (2020), with PyMARL's values.
  mixer: sum

qmix:
  extends: idqn
  source: Rashid et al. (2020), with PyMARL's values.
  mixer: monotonic

qplex:
  extends: idqn
  source: Wang et al. (2021), with the values of the authors' `qplex.yaml`.
  mixer: duplex
  mixer_heads: 10
  double_q: true

sra-qmix:
  extends: qmix
  source: The SRA-QMix paper's method. Our copy lacks its parameters, so the values are QMIX's.

qtran:
  extends: idqn
  source: Son et al. (2019), with the values of PyMARL's QTRAN.
  critic_hiddens: [64, 64]
  opt_coeff: 1
  nopt_coeff: 0.1

qtran-alt:
  extends: qtran

pqn-vdn:
  extends: base
  source: Gallici et al. (2025), with the authors' values for SMAX.
  mixer: sum
  individual_rewards: true
  fcnet_hiddens: [512, 512]
  layer_norm: true
  normalize_observations: true
  use_gru: true
  max_seq_len: 128
  observe_agent_id: true
  gamma: 0.99
  lambda_: 0.85
  epsilon: [[0, 1.0], [0.1, 0.01]]
  num_envs_per_env_runner: 128
  train_batch_size: 16_384
  minibatch_size: 1024
  num_epochs: 4
  lr: 2.5e-4
  lr_final_scale: 0
  grad_clip: 1

# Policy gradients

pymarl-on-policy:
  extends: pymarl
  num_envs_per_env_runner: 8
  train_batch_size: 8 episodes
  max_seq_len: 1 episode
  minibatch_size: null
  num_epochs: 1
  lambda_: 0.8
  entropy_coeff: 0

coma:
  extends: pymarl-on-policy
  source: Foerster et al. (2018), with PyMARL's values.
  critic_hiddens: [128, 128]
  action_std: 0.5
  epsilon: [[0, 0.5], [100_000, 0.01]]
  tau: 1
  target_update_interval: 4 # PyMARL's 200 critic steps, with one for each of 50 time steps.

vdac:
  extends: pymarl-on-policy
  source: VDAC-mix of Su et al. (2021), with the authors' values.
  mixer: monotonic
  central_critic: false
  critic_hiddens: [64]
  clip_param: null
  vf_loss_coeff: 0.1
  action_std: 1

ippo:
  extends: base
  source: The IPPO of Yu et al. (2022), with the authors' values for Spread.
  central_critic: false
  individual_rewards: true
  fcnet_hiddens: [64, 64]
  critic_hiddens: [64, 64]
  activation: tanh
  layer_norm: true
  use_gru: true
  max_seq_len: 10
  action_std: 1
  gamma: 0.99
  lambda_: 0.95
  clip_param: 0.2
  entropy_coeff: 0.01
  vf_loss_coeff: 0.5
  normalize_values: true
  num_envs_per_env_runner: 128
  train_batch_size: 3200
  minibatch_size: null
  num_epochs: 10
  lr: 7.0e-4
  optimizer_epsilon: 1.0e-5
  grad_clip: 10

mappo:
  extends: ippo
  source: Yu et al. (2022), with the authors' values for Spread.
  central_critic: true
  individual_rewards: false

happo:
  extends: mappo
  source: Kuba et al. (2022), with the defaults of the authors' HARL library.
  share_parameters: false
  fcnet_hiddens: [128, 128]
  critic_hiddens: [128, 128]
  activation: relu
  use_gru: false
  action_std: 0.37
  vf_loss_coeff: 1
  num_envs_per_env_runner: 20
  train_batch_size: 4000
  num_epochs: 5
  lr: 5.0e-4

mat:
  extends: mappo
  source: Wen et al. (2022), with the authors' values for SMAC's 6h_vs_8z.
  central_critic: false
  fcnet_hiddens: [64]
  critic_hiddens: [64]
  transformer_layers: 1
  num_heads: 1
  activation: gelu
  use_gru: false
  observe_agent_id: true
  action_std: 0.37
  clip_param: 0.05
  vf_loss_coeff: 1
  num_envs_per_env_runner: 32
  num_epochs: 15
  lr: 5.0e-4

# DDPG

ddpg:
  extends: base
  source: The DDPG baseline of Lowe et al. (2017), with the authors' values.
  central_critic: false
  individual_rewards: true
  share_parameters: false
  fcnet_hiddens: [64, 64]
  critic_hiddens: [64, 64]
  epsilon: 0
  action_std: 0.3
  logit_coeff: 1.0e-3
  gamma: 0.95
  replay_capacity: 1_000_000
  train_batch_size: 1024
  env_steps_per_update: 100
  num_steps_sampled_before_learning_starts: 25_600
  tau: 0.01
  target_update_interval: 1
  lr: 0.01
  grad_clip: 0.5

maddpg:
  extends: ddpg
  source: Lowe et al. (2017), with the authors' values.
  central_critic: true

masac:
  extends: base
  source: The values of Haarnoja et al. (2018), and BenchMARL's target for discrete actions.
  central_critic: true
  individual_rewards: false
  fcnet_hiddens: [256, 256]
  critic_hiddens: [256, 256]
  action_std: 1
  twin_q: true
  initial_alpha: 1
  discrete_target_entropy: 0.2
  continuous_target_entropy: -1
  gamma: 0.99
  replay_capacity: 1_000_000
  train_batch_size: 256
  env_steps_per_update: 1
  num_steps_sampled_before_learning_starts: 1000
  tau: 0.005
  target_update_interval: 1
  lr: 3.0e-4

sra-maddpg:
  extends: maddpg
  source: The SRA-QMix paper's baseline. Our copy lacks its parameters, so the values are MADDPG's.

bicnet:
  extends: ddpg
  source: The method of Peng et al. (2017), with the MACDDPG paper's `lr` and MADDPG's other values.
  communication: bidirectional
  share_parameters: true
  lr: 1.0e-3

macddpg:
  extends: maddpg
  source: Our interpretation of the paper, with its `lr` and `cluster_k` and MADDPG's other values.
  communication: cluster
  num_heads: 1
  share_parameters: true
  mixer: sum
  counterfactual: true
  action_samples: 4
  entropy_coeff: 0.01
  lr: 1.0e-3

# Graph Q-learning

gcrl:
  extends: base
  source: >-
    The GCRL-EDA paper's baseline. The paper omits `lr`, `tau` and the update frequency, which are
    those of DGN's code for Surviving, and `num_heads`, which is that of Jiang et al. (2020).
  communication: mean
  fcnet_hiddens: [64]
  num_heads: 8
  max_neighbors: 48
  individual_rewards: true
  freeze_graph: true
  gamma: 0.99
  epsilon: [[0, 0.99], [1, 0.01]]
  replay_capacity: 650_000
  train_batch_size: 64
  env_steps_per_update: 20
  num_steps_sampled_before_learning_starts: 1000
  tau: 0.02
  target_update_interval: 1
  lr: 1.0e-4

gcrl-mha:
  extends: gcrl
  communication: multi-head

gcrl-msda:
  extends: gcrl
  communication: dilated

gcrl-eda:
  extends: gcrl
  source: >-
    The GCRL-EDA paper, with its baselines' values. `explore_duration` is 0.4 times a typical path
    to food on Surviving, and `l2_coeff` is our choice.
  communication: [multi-head, dilated]
  attention_kl_coeff: 1.5e-3
  l2_coeff: 1.0e-6
  explore_duration: 3

# Tabular Q-learning

tabular-q:
  extends: base
  source: >-
    Watkins (1989). The event-triggered paper omits `gamma`, `lr` and `epsilon`, so their values and
    decay are ours.
  fcnet_hiddens: [64, 64]
  table_size: 10_000
  gamma: 0.99
  epsilon: [[0, 0.1], [0.7, 0.1], [0.9, 0]]
  train_batch_size: 1
  lr: 0.9
  lr_final_scale: 0.5
  grad_clip: 10

event-q:
  extends: tabular-q
  source: The event-triggered paper, with our interpretation of its trigger and the values of `tabular-q`.
  trigger: drop
