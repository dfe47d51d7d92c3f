"""`perwatt audit`: a fleet's history from Prometheus, and what other settings or fewer replicas would save."""
