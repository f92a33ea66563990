"""The commands that measure training and inference speed, and the self-test."""
