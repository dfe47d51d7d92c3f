"""Whatever applies settings and runs a workload, behind one protocol."""
