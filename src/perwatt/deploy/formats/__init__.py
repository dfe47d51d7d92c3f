"""The files that people deploy with: one reader and writer a format."""
