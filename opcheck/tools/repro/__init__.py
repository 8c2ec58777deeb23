"""Writes scripts that show a failure without opcheck."""
