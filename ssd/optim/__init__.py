"""Parameter groups, optimizers, schedules and the EMA."""
