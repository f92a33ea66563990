"""What runs a model: the step, the loop, checkpoints and ranks."""
