"""A training run: its set-up, the loop, the step, resuming and recording."""
