# Random start cells in every episode.
algorithm: event-q
env: formation
env_config:
  random_starts: true
budget_steps: 1_000_000
