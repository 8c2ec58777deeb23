"""Blocks as small graphs of ops, and the passes that optimise them."""
