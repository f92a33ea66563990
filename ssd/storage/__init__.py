"""What a run stores: its checkpoints, logs and output folder, and the remote mirror of that folder."""
