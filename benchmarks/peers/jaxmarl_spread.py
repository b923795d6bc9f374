"""Step JaxMARL's Spread in 128 parallel environments, and print the steps per CPU second."""

import time
from typing import Any

import jax
from jaxmarl import make

NUM_ENVS, STEPS = 128, 5000
env = make("MPE_simple_spread_v3")


def step(state: Any, key: jax.Array) -> tuple[Any, Any]:
    sampled_actions = jax.random.randint(key, (env.num_agents, NUM_ENVS), 0, 5)
    actions = dict(zip(env.agents, sampled_actions, strict=True))
    obs, state, reward, *_ = jax.vmap(env.step)(jax.random.split(key, NUM_ENVS), state, actions)
    return state, jax.tree.map(jax.numpy.sum, (obs, reward))  # Prevents dead-code elimination.


@jax.jit
def run_rollout(key: jax.Array) -> Any:
    _, state = jax.vmap(env.reset)(jax.random.split(key, NUM_ENVS))
    return jax.lax.scan(step, state, jax.random.split(key, STEPS))


if __name__ == "__main__":
    jax.block_until_ready(run_rollout(jax.random.key(0)))
    start_time = time.process_time()
    jax.block_until_ready(run_rollout(jax.random.key(1)))
    print(NUM_ENVS * STEPS / (time.process_time() - start_time))
