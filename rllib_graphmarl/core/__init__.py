"""The RLlib classes that all algorithms share."""
