"""The tuner: it searches for better settings, proves the best, and explains it. Start reading at `tuner.py`."""
