"""The commands that measure without searching: bench, sweep and check."""
