"""From label files and archives to a catalog, and back."""
