"""The training loop, and one config per algorithm that selects an actor, a loss and defaults."""
