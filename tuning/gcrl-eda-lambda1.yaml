# The GCRL-EDA paper's sweep of lambda1, the weight of the attention regularizer.
algorithm: gcrl-eda
env: surviving
search:
  seeds: 3
  metric: agent_return_mean
  final_episodes: 32
  space:
    attention_kl_coeff: [1.5, 1.5e-1, 1.5e-3, 1.5e-5, 1.5e-9]
