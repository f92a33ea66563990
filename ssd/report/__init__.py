"""What each HTML report shows, and the data check."""
