"""Numbers, changes and metrics as plain text, for every command that puts them in a sentence or a table."""
