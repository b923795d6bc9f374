all:
  default_steps: 2_000_000
  min_sample_timesteps_per_iteration: 12_800
  evaluation_duration: 128
