"""Reading and setting cards."""
