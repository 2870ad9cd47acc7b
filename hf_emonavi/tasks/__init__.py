"""What can be learned. A task is one file."""
