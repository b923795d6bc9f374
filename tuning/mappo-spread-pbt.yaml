# A population that adapts its learning rate and entropy bonus as it trains.
algorithm: mappo
env: spread
budget_steps: 2_000_000
search:
  method: random
  scheduler: pbt
  samples: 4
  seeds: 1
  final_episodes: 1000
  space:
    lr: {low: 3.0e-4, high: 1.0e-2, log: true}
    entropy_coeff: {low: 1.0e-3, high: 0.1, log: true}
