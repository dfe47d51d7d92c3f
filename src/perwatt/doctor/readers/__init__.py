"""Readers of what engines and benchmarks print, and of the files and folders that hold it."""
