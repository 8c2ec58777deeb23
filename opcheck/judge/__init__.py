"""Error budgets from noise samples, verdicts from budgets, and the text of a failure."""
