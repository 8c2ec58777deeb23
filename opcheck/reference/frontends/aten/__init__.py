"""A PyTorch function as a reference: each ATen call is redone in float64, with rounding noise.

`bridge` calls the function, `mode` intercepts its ATen calls, and `rules` says how each rounds.
"""
