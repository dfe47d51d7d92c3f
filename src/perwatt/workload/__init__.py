"""The requests of a run: their arrivals and lengths, from a description, a trace or a file of prompts."""
