"""The data pipeline: label files are read into a catalog, split, planned into batches and loaded as pixels."""
