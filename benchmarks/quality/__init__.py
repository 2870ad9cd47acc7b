"""One untuned EmoNAVI run against a swept AdamW and the tuning-free optimizers. See docs/quality.md."""
