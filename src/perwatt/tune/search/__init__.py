"""The ways to choose a trial, which `propose.py` lists, and the simulator that guides them."""
