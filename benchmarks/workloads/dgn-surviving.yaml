# pytorch_DGN's work: 100 agents, width 64, two one-head attention layers, and five updates of 64
# transitions for each episode of 500 steps.
algorithm: gcrl-mha
env: surviving
budget_steps: 48_000
fcnet_hiddens: [64]
comm_layers: 2
num_heads: 1
layer_norm: false
dueling: false
double_q: false
observe_last_action: false
use_gru: false
n_step: 1
lambda_: 0
replay_mode: transitions
gamma: 0.99
lr: 1.0e-4
epsilon: 0.9
explore_duration: 1
train_batch_size: 64
env_steps_per_update: 100
num_steps_sampled_before_learning_starts: 0
tau: 1
target_update_interval: 25
num_envs_per_env_runner: 16
rollout_fragment_length: 25
