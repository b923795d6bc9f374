extends: highway-batched
all:
  gamma: 0.96
  default_steps: 1_500_000
  metrics_num_episodes_for_smoothing: 2000

vdn:
  fcnet_hiddens: [128, 128]

idqn:
  fcnet_hiddens: [192, 128]
  gamma: 0.95
  lr: 4.0e-3
  weight_averaging: 0.05
  default_steps: 4_000_000
