# The MACDDPG paper's sweep of k, which controls when an agent increases its communication range.
algorithm: macddpg
env: spread
search:
  seeds: 3
  final_episodes: 2500
  space:
    cluster_k: [0.01, 0.1, 1, 10]
