"""Rigs on a Ray cluster: trials side by side on its nodes, or one engine across them."""
