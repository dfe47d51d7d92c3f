"""Pacing: fewer and fuller decode steps, with rests between them."""
