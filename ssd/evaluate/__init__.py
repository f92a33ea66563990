"""Scoring a model: detection metrics, their confidence intervals, error analysis, and the comparison of runs."""
