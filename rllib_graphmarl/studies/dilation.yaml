summary: When dilation and GCRL-EDA's ensemble help, on Surviving with more neighbors per agent.
seeds: 5
# The conditions are not in the paper. The runs have the preset, which learns sooner than the recipe.
tasks:
  default: # About 5 neighbors at reset.
    <<: &task
      quick_steps: 2000
      episodes: 16
      metric: agent_return_mean
      variants:
        gcrl-mha: {algorithm: gcrl-mha}
        gcrl-msda: {algorithm: gcrl-msda}
        window-msda: {algorithm: gcrl-msda, dilation_sampler: window}
        gcrl-eda: {algorithm: gcrl-eda}
    settings: &common {env: surviving, budget_steps: 40_000, num_evaluations: 0}
  long-range: # About 15.
    <<: *task
    settings: {<<: *common, env.comm_range: 6}
  dense: # About 17.
    <<: *task
    settings: {<<: *common, env.size: 15}
claims:
  - text: By default, dilated attention beats multi-head attention.
    above: {default/gcrl-msda: [default/gcrl-mha]}
  - text: By default, so does the window sampler.
    above: {default/window-msda: [default/gcrl-mha]}
  - text: By default, the ensemble beats both of its members.
    above: {default/gcrl-eda: [default/gcrl-mha, default/gcrl-msda]}
  - text: At a longer communication range, dilated attention beats multi-head attention.
    above: {long-range/gcrl-msda: [long-range/gcrl-mha]}
  - text: At a longer communication range, so does the window sampler.
    above: {long-range/window-msda: [long-range/gcrl-mha]}
  - text: At a longer communication range, the ensemble beats both of its members.
    above: {long-range/gcrl-eda: [long-range/gcrl-mha, long-range/gcrl-msda]}
  - text: In a denser team, dilated attention beats multi-head attention.
    above: {dense/gcrl-msda: [dense/gcrl-mha]}
  - text: In a denser team, so does the window sampler.
    above: {dense/window-msda: [dense/gcrl-mha]}
  - text: In a denser team, the ensemble beats both of its members.
    above: {dense/gcrl-eda: [dense/gcrl-mha, dense/gcrl-msda]}
