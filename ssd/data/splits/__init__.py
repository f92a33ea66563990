"""Splitting data into training and validation without leaks, and recognising the images that a model has seen."""
