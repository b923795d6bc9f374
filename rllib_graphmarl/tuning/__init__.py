"""Hyperparameter searches and multi-seed comparisons on Ray Tune."""
