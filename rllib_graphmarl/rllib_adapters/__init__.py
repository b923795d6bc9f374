"""Adapts this package's environments and models to RLlib's built-in algorithms."""
