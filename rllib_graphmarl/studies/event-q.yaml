summary: Decisions that an event trigger saves, and what that does to the paths.
seeds: 5
tasks:
  formation:
    quick_steps: 20_000
    quick_episodes: 1
    episodes: 1 # The starts are fixed.
    settings:
      algorithm: event-q
      env: formation
      recipe: paper
      budget_steps: 300_000
      num_envs_per_env_runner: 32
      train_batch_size: 32
    variants:
      every-step: {algorithm: tabular-q}
      sigma-0.01: {trigger_sigma: 0.01}
      sigma-0.02: {trigger_sigma: 0.02}
      sigma-0.05: {trigger_sigma: 0.05}
      sigma-0.1: {trigger_sigma: 0.1}
      sigma-0.05-as-printed: {trigger_sigma: 0.05, trigger: printed}
claims:
  - text: With a sigma of 0.05, agents make at least 45% fewer decisions.
    metric: measures/decisions_saved
    above: {formation/sigma-0.05: [0.45]}
  - text: The same, with the trigger as the paper prints it.
    metric: measures/decisions_saved
    above: {formation/sigma-0.05-as-printed: [0.45]}
  - text: A larger sigma saves more.
    metric: measures/decisions_saved
    above: {formation/sigma-0.1: [formation/sigma-0.01]}
  - text: Final paths are as short, which we take as under a tenth longer.
    metric: episode_len_mean
    factor: 0.909
    above: {formation/every-step: [formation/sigma-0.05]}
