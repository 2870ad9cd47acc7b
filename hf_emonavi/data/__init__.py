"""Files to rows, rows to tokens and labels, and batches."""
