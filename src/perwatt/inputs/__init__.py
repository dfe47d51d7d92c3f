"""Readers of what people write: YAML, tables, numbers, dates and shell commands."""
