"""Timing the machine, and the self-test."""
