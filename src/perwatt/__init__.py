"""Fewer joules per token. The `perwatt` command, its JSON and `perwatt.api` are public; all else is internal."""
