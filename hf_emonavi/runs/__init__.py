"""What a run leaves in its folder: its record, checkpoints, card and report."""
