"""Written by a model that had seen neither the cases nor the judge, after public bug reports.

Each fault keeps its report's trigger. Where a report gives only a symptom, the cause is modelled.
"""
