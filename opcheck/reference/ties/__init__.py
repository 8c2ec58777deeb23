"""Ties: where several answers are right, the reference makes the choices that the kernel made.

A *site* is one call that picks among values, such as a maximum or a sort. `candidates` and `order`
say what a site may pick, and `sites` makes a pass of the reference pick as it is told. `probe` runs
such passes. With it, `returned` and `search` infer the kernel's indices, `shares` how it split tied
gradients, and `influence` what depends on the rest. `matching` combines those.
"""
