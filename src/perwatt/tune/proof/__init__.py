"""Pruning a candidate, and confirming it on fresh runs."""
