"""One run's training: its settings, the Trainer, micro-batches and the validator."""
