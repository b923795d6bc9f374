# `published` has the delay of RESCO's best learner (Ault and Sharon, 2021) in its best training
# episode, and the steps of that learner's run. `final_settings` apply to the final evaluation.
summary: Signal control on RESCO's eight networks with one set of options, against its best learners.
seeds: 5
tasks:
  cologne1: &task
    quick_steps: 200
    quick_episodes: 1
    quick_settings: {env.num_seconds: 300}
    episodes: 3
    metric: measures/delay
    settings: &common
      env: signals
      env.network: cologne1
      env.delta_time: 10
      env.yellow_time: 3
      env.min_green: 0
      env.observation: phases
      env.reward_fn: delay
      num_evaluations: 0
      budget_steps: 3_600
      score_actions: true
      observe_agent_id: false
      observe_last_action: false
      use_gru: false
      fcnet_hiddens: [48, 48]
      layer_norm: false
      dueling: true
      individual_rewards: true
      gamma: 0.8
      n_step: 1
      lambda_: 0
      advantage_learning: 0
      tau: 0.05
      optimizer: muon
      lr: 3.0e-3
      lr_final_scale: 0.05
      weight_averaging: 0
      train_batch_size: 32
      env_steps_per_update: 2
      rollout_fragment_length: 20
      num_steps_sampled_before_learning_starts: 100
      boltzmann: true
      epsilon: [[0, 0.4], [0.3, 0.1], [1, 0.03]]
    variants:
      idqn: {algorithm: idqn}
    published: {idqn: [26.05, 36_000]}
  cologne3:
    <<: *task
    settings: {<<: *common, env.network: cologne3}
    published: {idqn: [23.99, 36_000]}
  cologne8:
    <<: *task
    settings: {<<: *common, env.network: cologne8}
    published: {idqn: [21.62, 504_000]}
  ingolstadt1:
    <<: *task
    settings: {<<: *common, env.network: ingolstadt1}
    published: {idqn: [20.90, 504_000]}
  ingolstadt7:
    <<: *task
    settings: {<<: *common, env.network: ingolstadt7}
    published: {idqn: [31.19, 36_000]}
  ingolstadt21:
    <<: *task
    settings: {<<: *common, env.network: ingolstadt21}
    published: {idqn: [59.64, 36_000]}
  grid4x4:
    <<: *task
    settings: {<<: *common, env.network: grid4x4}
    published: {idqn: [32.95, 36_000]}
  arterial4x4:
    <<: *task
    settings: {<<: *common, env.network: arterial4x4, env.delta_time: 5, env.yellow_time: 2}
    published: {idqn: [654.13, 1_008_000]}
  cologne8-to-ingolstadt1:
    <<: *task
    settings: {<<: *common, env.network: cologne8}
    final_settings: {env.network: ingolstadt1}
    published: {idqn: [20.90, 504_000]}
claims:
  - text: On cologne1, the final policy has less delay than the best published learner.
    above: {26.05: [cologne1/idqn]}
  - text: On cologne3, the final policy has less delay than the best published learner.
    above: {23.99: [cologne3/idqn]}
  - text: On cologne8, the final policy has less delay than the best published learner.
    above: {21.62: [cologne8/idqn]}
  - text: On ingolstadt1, the final policy has less delay than the best published learner.
    above: {20.90: [ingolstadt1/idqn]}
  - text: On ingolstadt7, the final policy has less delay than the best published learner.
    above: {31.19: [ingolstadt7/idqn]}
  - text: On ingolstadt21, the final policy has less delay than the best published learner.
    above: {59.64: [ingolstadt21/idqn]}
  - text: On grid4x4, the final policy has less delay than the best published learner.
    above: {32.95: [grid4x4/idqn]}
  - text: On arterial4x4, the final policy has less delay than the best published learner.
    above: {654.13: [arterial4x4/idqn]}
  - text: So has a policy on ingolstadt1 that was trained on cologne8 alone.
    above: {20.90: [cologne8-to-ingolstadt1/idqn]}
