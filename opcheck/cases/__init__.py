"""From an op's declared space to cases, and from a case to its data."""
