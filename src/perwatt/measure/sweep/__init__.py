"""Latency and energy against load, and the capacity inside the SLOs."""
