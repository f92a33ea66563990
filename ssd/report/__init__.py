"""The HTML reports of training, evaluation, comparison and the data check, with their advice and warnings."""
