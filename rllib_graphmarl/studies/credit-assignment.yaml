summary: VDN, QMIX, QTRAN, VDAC and COMA on two small games and Spread.
seeds: 5
tasks:
  matrix-game:
    quick_steps: 1000
    quick_episodes: 100
    episodes: 100
    settings: {env: matrix-game, recipe: paper, budget_steps: 20_000, num_envs_per_env_runner: 8}
    variants: &games # Uniform exploration, as in the papers that use these games.
      vdn: {algorithm: vdn, epsilon: 1}
      qmix: {algorithm: qmix, epsilon: 1}
      qtran: {algorithm: qtran, epsilon: 1}
      vdac: {algorithm: vdac}
      coma: {algorithm: coma}
  two-step:
    quick_steps: 1000
    quick_episodes: 100
    episodes: 100
    settings: {env: two-step, recipe: paper, budget_steps: 20_000, num_envs_per_env_runner: 8}
    variants: *games
  spread:
    quick_steps: 20_000
    quick_episodes: 200
    episodes: 1000
    settings: {env: spread, recipe: paper, budget_steps: 2_000_000, num_envs_per_env_runner: 8}
    variants:
      vdn: {algorithm: vdn}
      qmix: {algorithm: qmix}
      qtran: {algorithm: qtran}
      vdac: {algorithm: vdac}
      coma: {algorithm: coma}
claims:
  - text: Where payoffs are not monotonic, QTRAN finds a better joint action than VDN and QMIX.
    above: {matrix-game/qtran: [matrix-game/vdn, matrix-game/qmix]}
  - text: In the two-step game, QMIX's mixer finds a better joint action than VDN's sum.
    above: {two-step/qmix: [two-step/vdn]}
  - text: On a larger task too, QMIX beats VDN.
    above: {spread/qmix: [spread/vdn]}
  - text: On a larger task, QMIX beats QTRAN and COMA.
    above: {spread/qmix: [spread/qtran, spread/coma]}
  - text: A decomposed critic, as in VDAC, beats COMA's central one.
    above: {spread/vdac: [spread/coma]}
