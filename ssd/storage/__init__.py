"""What a run keeps: checkpoints, the run's folder, and its remote copy."""
