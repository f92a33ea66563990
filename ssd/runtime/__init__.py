"""What a run needs from the machine: the device and its precision, distributed ranks, signals and memory."""
