"""What the runs so far predict for every setting. Both the search and the proof read it."""
