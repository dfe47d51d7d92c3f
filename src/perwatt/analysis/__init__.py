"""Pure functions from runs to metrics and findings."""
