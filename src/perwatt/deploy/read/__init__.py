"""Users' deployment files. Each format reads the engine's command, and can edit it where it stands."""
