# An introductory search of a few minutes: Optuna suggests trials, and ASHA stops the weak ones.
algorithm: qmix
env: spread
budget_steps: 200_000
search:
  method: optuna
  scheduler: asha
  samples: 12
  final_episodes: 1000
  space:
    lr: {low: 3.0e-4, high: 1.0e-2, log: true}
    tau: {low: 0.01, high: 0.3, log: true}
    n_step: {low: 1, high: 5}
