"""Mutants made by rule, as a measure that nobody has tuned the cases for."""
