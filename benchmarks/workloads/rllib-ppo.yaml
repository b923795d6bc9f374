# RLlib PPO's settings: one policy for 100 agents, 64x64 networks for actions and for values, and four
# epochs over batches of 1,000 steps, in quarters.
algorithm: ippo
env: surviving
budget_steps: 10_000
fcnet_hiddens: [64, 64]
critic_hiddens: [64, 64]
communication: null
layer_norm: false
observe_last_action: false
use_gru: false
gamma: 0.99
optimizer: adam
weight_averaging: 0
neighbor_weight: 0
entropy_coeff: 0.01
lr: 3.0e-4
lr_final_scale: 1
train_batch_size: 1000
minibatch_size: 250
num_epochs: 4
num_envs_per_env_runner: 20
min_sample_timesteps_per_iteration: 1000
