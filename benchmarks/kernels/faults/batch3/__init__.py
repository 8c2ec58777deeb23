"""Faults of low-bit types and of the operators of language models, written beside their cases."""
