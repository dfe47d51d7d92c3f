"""The files of a recipe: scripts, the diff of a user's file, and notes for clients."""
