"""Pure functions from runs to figures and findings."""
