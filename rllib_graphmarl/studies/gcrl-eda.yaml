summary: GCRL-EDA against its parts and MAPPO, on games, routing and traffic.
seeds: 5
tasks:
  surviving:
    quick_steps: 2000
    episodes: 100
    settings: &surviving
      env: surviving
      recipe: paper
      budget_steps: 400_000
      num_envs_per_env_runner: 16
      replay_capacity: 410_000 # Like the paper's 650,000, it holds the whole run.
    variants: &four
      gcrl: {algorithm: gcrl}
      gcrl-mha: {algorithm: gcrl-mha}
      gcrl-msda: {algorithm: gcrl-msda}
      gcrl-eda: {algorithm: gcrl-eda}
  # Its variants are compared with those of `surviving`.
  ablations:
    quick_steps: 2000
    episodes: 100
    settings: {<<: *surviving, algorithm: gcrl-eda}
    variants:
      lambda1-1.5: {attention_kl_coeff: 1.5}
      lambda1-1.5e-1: {attention_kl_coeff: 1.5e-1}
      lambda1-1.5e-5: {attention_kl_coeff: 1.5e-5}
      lambda1-1.5e-9: {attention_kl_coeff: 1.5e-9}
      no-regularizer: {attention_kl_coeff: 0}
      no-ez-greedy: {explore_duration: 1}
  routing:
    quick_steps: 4000
    episodes: 200
    settings: {env: routing, recipe: paper, budget_steps: 200_000, num_envs_per_env_runner: 16}
    variants: *four
  # In 20,000 steps, the recipe would make 950 updates. The paper's Algorithm 1 updates at each step.
  highway:
    quick_steps: 1100
    episodes: 50
    quick_settings: {env: highway-batched, env.vehicles_count: 10}
    settings: {env: highway-batched, recipe: paper, budget_steps: 20_000, num_envs_per_env_runner: 4}
    variants:
      mappo: {algorithm: mappo, individual_rewards: true}
      <<: &driving
        gcrl-mha: {algorithm: gcrl-mha, env_steps_per_update: 1}
        gcrl-eda: {algorithm: gcrl-eda, env_steps_per_update: 1}
  intersection:
    quick_steps: 250
    episodes: 200
    quick_settings: &quick {num_steps_sampled_before_learning_starts: 200}
    settings: {env: intersection-batched, recipe: paper, budget_steps: 20_000, num_envs_per_env_runner: 4}
    variants: *driving
  crossroads:
    quick_steps: 700
    episodes: 50
    quick_settings: *quick
    settings: {algorithm: gcrl-eda, env: crossroads, recipe: paper, budget_steps: 200_000, train_batch_size: 128}
    variants:
      10-vehicles: {env.num_vehicles: 10}
      20-vehicles: {env.num_vehicles: 20}
      40-vehicles: {env.num_vehicles: 40}
claims:
  - text: On Surviving, GCRL-EDA scores highest.
    above: {surviving/gcrl-eda: [surviving/gcrl, surviving/gcrl-mha, surviving/gcrl-msda]}
  - text: On Surviving, plain graph convolution scores lowest.
    above: {surviving/gcrl-mha: [surviving/gcrl], surviving/gcrl-msda: [surviving/gcrl]}
  - text: A lambda1 of 1.5e-3 is the best of five.
    above:
      surviving/gcrl-eda:
        [ablations/lambda1-1.5, ablations/lambda1-1.5e-1, ablations/lambda1-1.5e-5, ablations/lambda1-1.5e-9]
  - text: The regularizer helps.
    above: {surviving/gcrl-eda: [ablations/no-regularizer]}
  - text: ez-greedy helps.
    above: {surviving/gcrl-eda: [ablations/no-ez-greedy]}
  - text: On Routing, GCRL-EDA does best.
    metric: measures/throughput
    above: {routing/gcrl-eda: [routing/gcrl, routing/gcrl-mha, routing/gcrl-msda]}
  - text: On the highway, GCRL-EDA beats GCRL-MHA and MAPPO.
    above: {highway/gcrl-eda: [highway/gcrl-mha, highway/mappo]}
  - text: At the intersection, GCRL-EDA beats GCRL-MHA.
    above: {intersection/gcrl-eda: [intersection/gcrl-mha]}
  - text: At the crossroads, denser traffic costs little, which we take as under a tenth of the arrival rate.
    metric: measures/arrival_rate
    factor: 0.9
    above: {crossroads/20-vehicles: [crossroads/10-vehicles], crossroads/40-vehicles: [crossroads/10-vehicles]}
