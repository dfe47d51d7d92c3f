"""Parsers of pasted and saved output: nvidia-smi, rocm-smi, engine logs, scrapes and benchmark results."""
