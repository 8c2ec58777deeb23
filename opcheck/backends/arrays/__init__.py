"""Backends on any library's arrays."""
