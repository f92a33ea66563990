"""The ways of running a training step: eager, compiled, or as one CUDA graph."""
