"""Saying why: gathering evidence, and the rules that judge it."""
