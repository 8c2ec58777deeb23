"""Looks for a call on which a mutant differs from its original by more than rounding.

It shares nothing with opcheck's cases, reference or judge: a mutant counts on its word alone, so a
blind spot in common would hide the very misses that the measure is for.
"""
