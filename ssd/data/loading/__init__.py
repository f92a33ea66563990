"""Batch loading: a plan makes every random choice of a batch, and an executor (DALI or Pillow) makes its pixels."""
