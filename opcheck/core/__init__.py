"""The types and formats that every other package shares."""
