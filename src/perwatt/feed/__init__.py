"""`perwatt feed`: a batch job that keeps every replica full, and resumes after a kill."""
