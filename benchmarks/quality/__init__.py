"""One untuned EmoNAVI run against a swept AdamW. See docs/quality.md."""
