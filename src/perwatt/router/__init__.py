"""`perwatt route`: policies with no I/O and no clock of their own, and the proxy that runs them."""
