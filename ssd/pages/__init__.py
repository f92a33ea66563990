"""HTML pages, their plots, and boxes drawn on pictures."""
