"""Where a run's work is done: one process, DDP, FSDP2 or ZeRO; launching them; and what fits their memory."""
