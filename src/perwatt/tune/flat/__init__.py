"""Less energy at the same latency: make the engine faster, and pace it back to the speed that it had."""
