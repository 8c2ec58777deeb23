"""Ties: where several answers are right, the reference follows the one that the kernel gave.

`candidates` says which elements a maximum or a sort may pick, and `sites` makes a pass of the
reference pick as it is told. `indices` and `shares` infer a kernel's choices from its answer, by
running the reference under other choices. `following` is the reference under the inferred ones.
"""
