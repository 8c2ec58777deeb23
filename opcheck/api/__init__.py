"""The ways in that work in the caller's process."""
