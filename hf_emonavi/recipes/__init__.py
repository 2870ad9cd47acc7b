"""The fine-tuning recipes. LoRA and full weights share one implementation, which starts in `run.py`."""
