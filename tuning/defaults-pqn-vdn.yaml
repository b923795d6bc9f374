# One configuration for six tasks, within the default budget. It takes about an hour on one core.
algorithm: pqn-vdn
budget_steps: 200_000
evaluation_duration: 64
seed: 100
search:
  method: optuna
  scheduler: asha
  samples: 16
  seeds: 1
  stages: 5
  final_episodes: 128
  confirm_seeds: 2
  space:
    lr: {low: 3.0e-3, high: 2.0e-2, log: true}
    train_batch_size: [512, 1024, 2048]
    minibatch_size: [128, 256]
    num_epochs: {low: 1, high: 3}
    advantage_learning: {low: 0.7, high: 0.95}
  tasks:
    - {env: spread, score_range: [-80, -25]}
    - {env: foraging, env.scenario: 10x10-3p-3f, env.version: 1, score_range: [0, 1]}
    - {env: warehouse, score_range: [0, 50]}
    - {env: "vmas:navigation", budget_steps: 50_000, score_range: [0, 17]}
    - {env: "jaxmarl:smax", env.map_name: 2s3z, budget_steps: 50_000, score_range: [1, 10]}
    - env: rllib_graphmarl.envs.grid.surviving:Surviving # By its class, it has no preset.
      env_config: {num_agents: 12, size: 10, num_sources: 1}
      individual_rewards: true
      budget_steps: 50_000
      score_range: [-950, 0]
