"""Fits the GPU profiles to public measurements, and tests each fit on data that it has not seen."""
