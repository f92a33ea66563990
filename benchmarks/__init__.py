"""Comparisons with peers, and checks of scale and endurance. Run them from the repository's root."""
