"""Turns a fused group into one generated kernel for each pass."""
