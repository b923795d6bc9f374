summary: Resource allocation on two timescales against one, by arrival rate, alpha and interval.
seeds: 5
tasks:
  default:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: &quick {num_steps_sampled_before_learning_starts: 4000}
    settings: &common {env: vehicular-cloud, recipe: paper, budget_steps: 600_000, num_envs_per_env_runner: 16}
    variants: &four
      qmix: {algorithm: qmix}
      maddpg: {algorithm: maddpg}
      sra-qmix: {algorithm: sra-qmix}
      sra-maddpg: {algorithm: sra-maddpg}
  rate-0.3:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: *quick
    settings: {<<: *common, env.arrival_rate: 0.3}
    variants: *four
  rate-2:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: *quick
    settings: {<<: *common, env.arrival_rate: 2}
    variants: *four
  alpha-0.5:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: *quick
    settings: {<<: *common, env.alpha: 0.5}
    variants: *four
  alpha-1.5:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: *quick
    settings: {<<: *common, env.alpha: 1.5}
    variants: *four
  interval:
    quick_steps: 6000
    quick_episodes: 200
    episodes: 512
    quick_settings: *quick
    settings: *common
    variants:
      sra-qmix-3: {algorithm: sra-qmix, env.interval: 3}
      sra-qmix-10: {algorithm: sra-qmix, env.interval: 10}
      sra-maddpg-3: {algorithm: sra-maddpg, env.interval: 3}
      sra-maddpg-10: {algorithm: sra-maddpg, env.interval: 10}
claims:
  - text: SRA-QMix earns more than SRA-MADDPG, at every arrival rate and alpha.
    above:
      default/sra-qmix: [default/sra-maddpg]
      rate-0.3/sra-qmix: [rate-0.3/sra-maddpg]
      rate-2/sra-qmix: [rate-2/sra-maddpg]
      alpha-0.5/sra-qmix: [alpha-0.5/sra-maddpg]
      alpha-1.5/sra-qmix: [alpha-1.5/sra-maddpg]
  - text: It earns 70% more.
    factor: 1.7
    above:
      default/sra-qmix: [default/sra-maddpg]
  - text: The small timescale raises the utility.
    above:
      rate-0.3/sra-qmix: [rate-0.3/qmix]
      rate-0.3/sra-maddpg: [rate-0.3/maddpg]
      default/sra-qmix: [default/qmix]
      default/sra-maddpg: [default/maddpg]
      rate-2/sra-qmix: [rate-2/qmix]
      rate-2/sra-maddpg: [rate-2/maddpg]
  - text: It raises the completion rate by 13% or more.
    metric: measures/completion_rate
    factor: 1.13
    above:
      default/sra-qmix: [default/qmix]
      default/sra-maddpg: [default/maddpg]
  - text: Adjusting more often earns more.
    above: {default/sra-qmix: [interval/sra-qmix-10], default/sra-maddpg: [interval/sra-maddpg-10]}
