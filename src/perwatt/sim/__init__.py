"""vLLM and its GPUs in virtual time: a scheduler, the time and power of a step, and the loop that joins them."""
