"""The values that flow from a study to a verdict, and their files."""
