# The number of steps for which ez-greedy repeats a random action. 1 is plain epsilon-greedy.
algorithm: gcrl-eda
env: surviving
search:
  seeds: 3
  metric: agent_return_mean
  final_episodes: 32
  space:
    explore_duration: [1, 3, 6, 12, zeta]
