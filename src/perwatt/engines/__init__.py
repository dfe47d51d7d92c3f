"""What each engine is like, and the supervision of its processes."""
