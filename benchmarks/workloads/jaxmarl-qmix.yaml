# JaxMARL's settings: a layer of 64 and a GRU of 64, hypernetworks of 128, double Q, and one update of
# 32 episodes for every 8 episodes. Its episodes have 26 steps.
algorithm: qmix
env: spread
env_config: {max_cycles: 26}
budget_steps: 133_120
fcnet_hiddens: [64]
use_gru: true
observe_agent_id: true
layer_norm: false
dueling: false
mixer_dim: 32
hypernet_dim: 128
double_q: true
n_step: 1
advantage_learning: 0
bound_mixer_state: false
mixer_residual: false
sample_with_replacement: true
lambda_: 0
gamma: 0.9
optimizer: adam
boltzmann: false
lr: 5.0e-3
lr_final_scale: 0
grad_clip: 25
epsilon: [[0, 1.0], [0.1, 0.05]]
replay_mode: episodes
replay_capacity: 135_000
train_batch_size: 832 # 32 episodes
env_steps_per_update: 208
num_steps_sampled_before_learning_starts: 0
tau: 1
target_update_interval: 200
num_envs_per_env_runner: 512
rollout_fragment_length: 26
