"""Progress, logs, pictures and the report page."""
