"""Training: setting a run up, the loop and its optimizer step, validation, checkpoints, resuming and logging."""
