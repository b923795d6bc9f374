"""Replay and rollout buffers, which turn rollouts into train batches."""
