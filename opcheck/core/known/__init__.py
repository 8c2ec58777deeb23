"""Known issues: failures that are expected, up to a stated symptom and size."""
