"""Evidence of a machine, and the readers of pasted and saved output that yield it."""
