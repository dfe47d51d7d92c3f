"""The result folder: its files, the journal of a study, and migrations from earlier releases."""
