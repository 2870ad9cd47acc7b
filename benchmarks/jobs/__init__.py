"""Whole jobs, from the command to the saved result: `emonavi` with nothing set, beside a practised user's run."""
