"""The plan, the child processes in which backends run, and the record of a run."""
