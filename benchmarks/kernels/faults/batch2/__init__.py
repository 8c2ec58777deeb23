"""Written by models that had seen neither the cases nor the judge."""
