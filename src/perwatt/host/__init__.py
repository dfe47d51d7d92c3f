"""The machine that perwatt runs on: atomic writes, locks, undo records, signals and secrets."""
