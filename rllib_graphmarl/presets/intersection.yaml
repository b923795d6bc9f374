extends: highway
all:
  gamma: 0.95
  default_steps: 16_000
