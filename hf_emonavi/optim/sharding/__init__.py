"""Weights that are spread over processes: by DDP, FSDP2 or ZeRO."""
