"""What the runs so far say of every setting. The search and the proof both read it, and never each other."""
