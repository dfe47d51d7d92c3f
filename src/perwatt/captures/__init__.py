"""Readers of what `nvidia-smi`, dcgm-exporter and home-made loggers print, as people paste it."""
