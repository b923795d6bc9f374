summary: MACDDPG against MADDPG, BiCNet and DDPG on four particle tasks, and its ablations.
seeds: 5
tasks:
  spread:
    quick_steps: 12_000
    quick_episodes: 200
    episodes: 2500
    quick_settings: &quick {num_steps_sampled_before_learning_starts: 2000}
    settings: &common {env: spread, recipe: paper, budget_steps: 2_000_000, lr: 1.0e-3, num_envs_per_env_runner: 32}
    variants:
      <<: &four
        ddpg: {algorithm: ddpg}
        maddpg: {algorithm: maddpg}
        bicnet: {algorithm: bicnet}
        macddpg: {algorithm: macddpg}
      k-0.01: {algorithm: macddpg, cluster_k: 0.01}
      k-10: {algorithm: macddpg, cluster_k: 10}
      k-100: {algorithm: macddpg, cluster_k: 100}
      no-counterfactual: {algorithm: macddpg, counterfactual: false}
      full-communication: {algorithm: macddpg, cluster_by: all}
      no-communication: {algorithm: macddpg, communication: null}
  speaker-listener:
    quick_steps: 12_000
    quick_episodes: 200
    episodes: 2500
    quick_settings: *quick
    settings: {<<: *common, env: speaker-listener}
    variants: *four
  # In the two competitive tasks, every algorithm has the same fixed opponent.
  tag:
    quick_steps: 12_000
    quick_episodes: 200
    episodes: 2500
    quick_settings: *quick
    settings: {<<: *common, env: tag, groups.agent.policy: random}
    variants: *four
  adversary:
    quick_steps: 12_000
    quick_episodes: 200
    episodes: 2500
    quick_settings: *quick
    settings: {<<: *common, env: adversary, groups.adversary.policy: random}
    variants: *four
claims:
  - text: In the cooperative tasks, MACDDPG beats MADDPG and DDPG.
    above:
      spread/macddpg: [spread/maddpg, spread/ddpg]
      speaker-listener/macddpg: [speaker-listener/maddpg, speaker-listener/ddpg]
  - text: In the cooperative tasks, BiCNet beats MADDPG and DDPG.
    above:
      spread/bicnet: [spread/maddpg, spread/ddpg]
      speaker-listener/bicnet: [speaker-listener/maddpg, speaker-listener/ddpg]
  - text: MACDDPG's predators score highest.
    metric: groups/adversary
    above: {tag/macddpg: [tag/maddpg, tag/bicnet, tag/ddpg]}
  - text: Against an adversary, MACDDPG scores highest.
    metric: groups/agent
    above: {adversary/macddpg: [adversary/maddpg, adversary/bicnet, adversary/ddpg]}
  - text: A k of 0.1 is best.
    above: {spread/macddpg: [spread/k-0.01, spread/k-10, spread/k-100]}
  - text: The counterfactual baseline helps.
    above: {spread/macddpg: [spread/no-counterfactual]}
  - text: Clusters beat both full communication and none.
    above: {spread/macddpg: [spread/full-communication, spread/no-communication]}
