"""Pruning a candidate, proving it on fresh runs, and measuring its headroom and its parts."""
