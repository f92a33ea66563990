"""Model export: one module for each format, and the check that an export agrees with its checkpoint."""
