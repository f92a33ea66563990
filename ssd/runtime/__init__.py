"""The machine: the device and its precision, the ranks, signals and memory."""
