"""Search, confirmation, explanation and the recipe."""
