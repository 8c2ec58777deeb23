"""Budgets from replays of any origin, verdicts from budgets, and the words for a failure."""
