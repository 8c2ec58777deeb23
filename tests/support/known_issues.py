"""A file of known issues with one entry."""

ENTRY = """format = 1

[[issue]]
name = "scaled"
ops = ["neg"]
dtypes = ["float32"]
symptoms = ["value"]
tensors = ["output", "grad.*"]
ceiling = 0.03
reason = "It is 1% off — for now."
"""
