"""Runs references written for NumPy, for PyTorch or as graphs on the reference engine."""
