"""Adapters between `TeamEnv` and other environment interfaces."""
