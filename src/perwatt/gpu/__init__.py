"""Reading and setting GPUs."""
