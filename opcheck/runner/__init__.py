"""From options to a results file: the plan, its work units, and the processes that run them."""
