"""The families of knobs, and the catalogue of values that are worth trying."""
