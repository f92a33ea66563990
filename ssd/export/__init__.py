"""Exporting a model: one file for each format, and their verification."""
