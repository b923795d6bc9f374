"""Batched multi-agent particle environments."""
