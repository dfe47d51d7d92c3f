"""Watching a deployment for as long as it runs. It sends no load and sets nothing."""
