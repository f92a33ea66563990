"""Reading label files and archives into catalogs, repairing and merging them, and writing them back."""
