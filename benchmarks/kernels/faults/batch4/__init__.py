"""Faults modelled on public bug reports, and written without sight of the cases.

Each keeps its report's trigger. Where the report gives no mechanism, the damage is made up.
"""
