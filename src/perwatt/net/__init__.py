"""HTTP, URLs, Prometheus scrapes, and the event loop and worker processes that they run in."""
