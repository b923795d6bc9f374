# EPyMARL's settings: a 64x64 network, double Q, and one update of 32 episodes for each episode.
algorithm: qmix
env: spread
budget_steps: 100_000
fcnet_hiddens: [64, 64]
use_gru: false
observe_agent_id: true
layer_norm: false
dueling: false
mixer_dim: 32
hypernet_dim: 64
double_q: true
n_step: 1
advantage_learning: 0
bound_mixer_state: false
mixer_residual: false
sample_with_replacement: true
lambda_: 0
gamma: 0.99
optimizer: adam
boltzmann: false
lr: 5.0e-4
lr_final_scale: 1
epsilon: [[0, 1.0], [50_000, 0.05]]
replay_mode: episodes
replay_capacity: 130_000
train_batch_size: 800 # 32 episodes of 25 steps
env_steps_per_update: 25
num_steps_sampled_before_learning_starts: 0
tau: 1
target_update_interval: 200
num_envs_per_env_runner: 32
rollout_fragment_length: 25
