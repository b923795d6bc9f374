# `published` has each variant's published score and its steps. Those of Level-Based Foraging are
# from Papoudakis et al. (2021), the best of 41 evaluations with options tuned for the benchmark.
# Those of the warehouse are read from Mava's plots, and that of SMAX is JaxMARL's.
# `final_settings` apply to the final evaluation.
summary: The default options on Level-Based Foraging, the warehouse, Spread, VMAS and SMAX.
seeds: 5
tasks:
  lbf-8x8-2p-2f-coop: &foraging
    quick_steps: 2000
    episodes: 500
    settings: {env: foraging, env.scenario: 8x8-2p-2f-coop, env.version: 1}
    final_settings: {env: &lbforaging rllib_graphmarl.envs.grid.foraging_reference:make_lbforaging, env.scenario: 8x8-2p-2f-coop, env.version: 1}
    variants:
      mappo: {algorithm: mappo, budget_steps: 10_000_000}
      qmix: {algorithm: qmix, budget_steps: 2_000_000}
      pqn-vdn: {algorithm: pqn-vdn, budget_steps: 2_000_000}
    published: {mappo: [1.00, 20_000_000], qmix: [0.96, 2_000_000]}
  lbf-10x10-3p-3f:
    <<: *foraging
    settings: {env: foraging, env.scenario: 10x10-3p-3f, env.version: 1}
    final_settings: {env: *lbforaging, env.scenario: 10x10-3p-3f, env.version: 1}
    published: {mappo: [0.99, 20_000_000], qmix: [0.84, 2_000_000]}
  lbf-15x15-3p-5f:
    <<: *foraging
    settings: {env: foraging, env.scenario: 15x15-3p-5f, env.version: 1}
    final_settings: {env: *lbforaging, env.scenario: 15x15-3p-5f, env.version: 1}
    published: {mappo: [0.77, 20_000_000], qmix: [0.09, 2_000_000]}
  lbf-15x15-4p-3f:
    <<: *foraging
    settings: {env: foraging, env.scenario: 15x15-4p-3f, env.version: 1}
    final_settings: {env: *lbforaging, env.scenario: 15x15-4p-3f, env.version: 1}
    published: {mappo: [0.96, 20_000_000], qmix: [0.15, 2_000_000]}
  lbf-15x15-4p-5f:
    <<: *foraging
    settings: {env: foraging, env.scenario: 15x15-4p-5f, env.version: 1}
    final_settings: {env: *lbforaging, env.scenario: 15x15-4p-5f, env.version: 1}
    published: {mappo: [0.70, 20_000_000], qmix: [0.25, 2_000_000]}
  rware-tiny-2ag: &warehouse
    quick_steps: 2000
    episodes: 100
    variants:
      mappo: {algorithm: mappo, budget_steps: 10_000_000}
    settings: {env: warehouse, env.scenario: tiny-2ag}
    final_settings: {env: "rware:rware-tiny-2ag-v2"}
    published: {mappo: [19, 20_000_000]}
  rware-tiny-4ag:
    <<: *warehouse
    settings: {env: warehouse, env.scenario: tiny-4ag}
    final_settings: {env: "rware:rware-tiny-4ag-v2"}
    published: {mappo: [44, 20_000_000]}
  rware-small-4ag:
    <<: *warehouse
    settings: {env: warehouse, env.scenario: small-4ag}
    final_settings: {env: "rware:rware-small-4ag-v2"}
    published: {mappo: [19, 20_000_000]}
  spread:
    quick_steps: 2000
    episodes: 500
    settings: {env: spread, budget_steps: 1_000_000}
    final_settings: {env: "mpe2.simple_spread_v4:parallel_env"}
    variants:
      mappo: {algorithm: mappo}
      qmix: {algorithm: qmix}
      pqn-vdn: {algorithm: pqn-vdn}
  vmas-navigation:
    quick_steps: 2000
    episodes: 200
    settings: {env: "vmas:navigation", budget_steps: 1_000_000}
    variants:
      mappo: {algorithm: mappo}
      pqn-vdn: {algorithm: pqn-vdn}
  smax-2s3z: &smax
    quick_steps: 2000
    episodes: 200
    metric: measures/win_rate
    settings: {env: "jaxmarl:smax", env.map_name: 2s3z, budget_steps: 10_000_000}
    variants:
      mappo: {algorithm: mappo}
      pqn-vdn: {algorithm: pqn-vdn}
    published: {mappo: [0.99, 1_000_000]}
  smax-3s5z:
    <<: *smax
    settings: {env: "jaxmarl:smax", env.map_name: 3s5z, budget_steps: 10_000_000}
    published: {}
  smax-5m_vs_6m:
    <<: *smax
    settings: {env: "jaxmarl:smax", env.map_name: 5m_vs_6m, budget_steps: 10_000_000}
    published: {}
claims: []
