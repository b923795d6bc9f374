"""Sampling: RLlib's env runner classes, and the loop that steps environments."""
