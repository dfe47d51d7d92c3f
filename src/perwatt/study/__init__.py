"""A study as people write it, read and checked."""
