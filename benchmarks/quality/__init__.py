"""One untuned EmoNAVI run against a swept AdamW. See docs/results/quality.md."""
