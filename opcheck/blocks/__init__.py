"""Blocks as users write, run and save them, and the shipped ones."""
