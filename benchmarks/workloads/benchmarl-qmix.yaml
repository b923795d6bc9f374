# BenchMARL's settings: episodes of 100 steps, a 256x256 network, and one update of 128 transitions for
# every 6 steps. Its mixer has no hidden hypernetwork layer, so ours does a little more.
algorithm: qmix
env: spread
env_config: {max_cycles: 100}
budget_steps: 18_000
fcnet_hiddens: [256, 256]
use_gru: false
observe_agent_id: false
layer_norm: false
dueling: false
mixer_dim: 32
hypernet_dim: 32
double_q: false
n_step: 1
advantage_learning: 0
bound_mixer_state: false
mixer_residual: false
sample_with_replacement: true
lambda_: 0
gamma: 0.99
optimizer: adam
boltzmann: false
lr: 5.0e-5
lr_final_scale: 1
grad_clip: 5
epsilon: [[0, 0.8], [1_000_000, 0.01]]
replay_mode: transitions
replay_capacity: 1_000_000
train_batch_size: 128
env_steps_per_update: 6
num_steps_sampled_before_learning_starts: 0
tau: 0.005
target_update_interval: 1
num_envs_per_env_runner: 60
rollout_fragment_length: 25
min_sample_timesteps_per_iteration: 1500
