"""Fits the card profiles to public measurements, and tests each fit on data that it has not seen."""
